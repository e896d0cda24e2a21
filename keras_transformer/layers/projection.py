"""The matrix product inside attention and the feed-forward network, quantized or with LoRA."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_transformer.backend import kernels
from keras_transformer.backend.packed import packed
from keras_transformer.backend.tensors import Tensor
from keras_transformer.errors import InputError, check_choice
from keras_transformer.layers.base import Part, register

_QUANTIZATIONS = ("int8", "int4", "float8")
_KERNEL = "0"  # Keras numbers a layer's arrays.


class _InKerasShape(keras.constraints.Constraint):
    """Keras gives heads an axis of their own, and a constraint such as `MaxNorm` counts axes."""

    def __init__(self, constraint: Callable[[Tensor], Tensor], shape: Sequence[int]) -> None:
        self._constraint, self._shape = constraint, tuple(shape)

    def __call__(self, weight: Tensor) -> Tensor:
        return ops.reshape(self._constraint(ops.reshape(weight, self._shape)), weight.shape)


@register
class Projection(Part, keras.layers.Dense):
    """A `Dense` that its parent makes, and that is therefore in no saved config.

    Keras's own would come back as a float layer that its quantized weights do not fit. This one
    stores its form beside its weights, and takes that form as it loads them.
    """

    _keeps_adapter = False
    merged: keras.Variable | None = None  # Its kernel with the adapter added: see `merged_lora`.

    @classmethod
    def between(cls, inputs: Sequence[int], outputs: Sequence[int], **options: Any) -> "Projection":
        """A built one, between rows that hold arrays of those shapes, flattened."""
        shapes = {"kernel_constraint": [*inputs, *outputs], "bias_constraint": outputs}
        shaped = {x: _InKerasShape(options[x], shapes[x]) for x in shapes if options.get(x)}
        projection = cls(math.prod(outputs), **options | shaped)
        projection.build((None, math.prod(inputs)))
        return projection

    def as_function(self) -> Callable[[Tensor], Tensor]:
        """The layer as a function of rows. A search asks once, so no step adds up a LoRA kernel."""
        if matrix := packed(self._kernel if self.merged is None else self.merged):
            return matrix.product(self.bias)
        if self.dtype_policy.name != "float32":
            return self
        kernel, bias = self.kernel, self.bias
        return lambda rows: kernels.affine(rows, kernel, bias)

    # LoRA. Keras's `enable_lora` makes the adapter, and adds it to `kernel`.

    def add_adapter(self, rank: int, alpha: float) -> None:
        """As `enable_lora`, but saving keeps the adapter apart, where Keras would merge it."""
        self.enable_lora(rank, alpha)
        self._keeps_adapter = True

    @property
    def has_adapter(self) -> bool:
        return self._keeps_adapter and self.merged is None

    def base_kernel(self) -> np.ndarray:
        return ops.convert_to_numpy(self._kernel)

    def merged_kernel(self) -> keras.Variable:
        a, b = map(ops.convert_to_numpy, (self.lora_kernel_a, self.lora_kernel_b))
        merged = _merge(self.base_kernel(), a, b, self.lora_alpha)
        return keras.Variable(merged, dtype=self.variable_dtype, name="kernel")

    def _shown(self, variables: list[keras.Variable]) -> list[keras.Variable]:
        if self.merged is None:
            return variables
        return [self.merged, self.bias] if self.use_bias else [self.merged]

    @property
    def kernel(self) -> Tensor:
        return super().kernel if self.merged is None else self.merged

    @property
    def weights(self) -> list[keras.Variable]:
        return self._shown(super().weights)

    @property
    def variables(self) -> list[keras.Variable]:
        return self._shown(super().variables)

    # Quantization.

    def quantize(self, mode: Any = None, type_check: bool = True, config: Any = None) -> None:
        check_choice("mode", mode or getattr(config, "mode", config), _QUANTIZATIONS)
        self.refuse_quantizing_an_adapter()
        super().quantize(mode, type_check=False, config=config)

    def refuse_quantizing_an_adapter(self) -> None:
        if self._keeps_adapter:
            raise InputError(
                "A model with LoRA on cannot be quantized. Export it, which merges the adapter, "
                "and quantize what `load_model` gives for the export."
            )

    def __delattr__(self, name: str) -> None:
        # Quantizing deletes the kernel, and Keras would then collect all garbage: 0.2 s each time.
        self._untrack_variable(getattr(self, name))
        super(keras.Layer, self).__delattr__(name)

    # Saving.

    def save_own_variables(self, store: Any) -> None:
        arrays: dict[str, Any] = {}
        super().save_own_variables(arrays)
        if self.quantization_mode:
            config = keras.saving.serialize_keras_object(self.quantization_config)
            arrays["quantization"] = as_array(config)
        if self.has_adapter:
            arrays[_KERNEL], arrays["lora_alpha"] = self._kernel, np.array([self.lora_alpha])
            arrays["lora_a"], arrays["lora_b"] = self.lora_kernel_a, self.lora_kernel_b
        for name, array in arrays.items():
            store[name] = array

    def load_own_variables(self, store: Any) -> None:
        arrays = read_store(store)
        self._take_form(arrays.pop("quantization", None), arrays.get(_KERNEL))
        a, b, alpha = (arrays.pop(name, None) for name in ("lora_a", "lora_b", "lora_alpha"))
        if a is not None and not self._keeps_adapter:
            arrays[_KERNEL] = _merge(arrays[_KERNEL], a, b, alpha[0])
        elif a is None and self._keeps_adapter:  # Keras zeroes both, and then neither can learn.
            a, b = ops.copy(self.lora_kernel_a), ops.zeros(self.lora_kernel_b.shape)
        super().load_own_variables(arrays)
        if self._keeps_adapter:
            self.lora_kernel_a.assign(a)
            self.lora_kernel_b.assign(b)

    def _take_form(self, stated: np.ndarray | None, kernel: np.ndarray | None) -> None:
        """Quantizes the layer if the stored one was. Older int8 files do not state their form."""
        int8 = kernel is not None and kernel.dtype == "int8" and kernel.shape[-1] == self.units
        if self.quantization_mode or (stated is None and not int8):
            return
        config = "int8" if stated is None else from_array(stated)
        replaced = self._kernel
        self.quantize(config=keras.saving.deserialize_keras_object(config))
        if self._kernel is not replaced:  # A function traced earlier must not use it unnoticed.
            replaced.assign(ops.full(replaced.shape, np.nan, replaced.dtype))


def _merge(kernel: np.ndarray, a: np.ndarray, b: np.ndarray, alpha: float) -> np.ndarray:
    return (kernel.astype("float64") + alpha / len(b) * (a @ b)).astype(kernel.dtype)


def read_store(store: Any) -> dict[str, Any]:
    """The arrays that Keras has stored for one layer."""
    return {name: np.asarray(store[name]) for name in store.keys()}  # noqa: SIM118 (it is no dict)


def as_array(settings: Any) -> np.ndarray:
    """As JSON, in the one form that a weights file holds."""
    return np.frombuffer(json.dumps(settings).encode(), "uint8")


def from_array(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())
