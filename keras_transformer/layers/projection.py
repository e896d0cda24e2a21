"""The matrix product inside attention and the feed-forward network."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_transformer.backend import kernels
from keras_transformer.backend.tensors import Tensor
from keras_transformer.errors import check_choice
from keras_transformer.layers.base import register

_QUANTIZATIONS = ("int8", "int4", "float8")


@register
class Projection(keras.layers.Dense):
    """A `Dense` that its parent makes, and that is therefore in no saved config.

    Keras's own would come back as a float layer that its quantized weights do not fit. This one
    stores its form beside its weights, and takes that form as it loads them.
    """

    @classmethod
    def between(cls, inputs: int, units: int, **kwargs: Any) -> "Projection":
        """A built one, from rows of `inputs` numbers to rows of `units`."""
        projection = cls(units, **kwargs)
        projection.build((None, inputs))
        return projection

    def as_function(self) -> Callable[[Tensor], Tensor]:
        """The layer as a function of rows. A search asks once, so no step adds up a LoRA kernel."""
        only_weights = self.dtype_policy.name == "float32" and self.activity_regularizer is None
        if not (only_weights and kernels.is_tuned()):
            return self
        kernel, bias = self.kernel, self.bias
        return lambda rows: kernels.affine(rows, kernel, bias)

    def quantize(self, mode: Any = None, type_check: bool = True, config: Any = None) -> None:
        check_choice("mode", mode, _QUANTIZATIONS)
        super().quantize(mode, type_check=False, config=config)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self.quantization_mode:
            config = json.dumps(keras.saving.serialize_keras_object(self.quantization_config))
            store["quantization"] = np.frombuffer(config.encode(), "uint8")

    def load_own_variables(self, store: Any) -> None:
        arrays = {name: store[name] for name in store.keys()}  # noqa: SIM118 (it is no dict)
        saved = arrays.pop("quantization", None)
        if not self.quantization_mode:
            if saved is not None:
                config = json.loads(np.asarray(saved).tobytes())
                self._become_quantized(keras.saving.deserialize_keras_object(config))
            elif self._is_int8_kernel(arrays.get("0")):
                self._become_quantized("int8")  # Older files do not state their form.
        super().load_own_variables(arrays)

    def _is_int8_kernel(self, array: Any) -> bool:
        return array is not None and array.dtype == "int8" and array.shape[-1] == self.units

    def _become_quantized(self, config: Any) -> None:
        replaced = self.kernel
        self.quantize(config=config)
        if self.kernel is not replaced:  # A function traced earlier must not go on using it unseen.
            replaced.assign(ops.full(replaced.shape, np.nan, replaced.dtype))

    def __delattr__(self, name: str) -> None:
        # Quantizing deletes the kernel, and Keras would then collect all garbage: 0.2 s each time.
        self._untrack_variable(getattr(self, name))
        super(keras.Layer, self).__delattr__(name)


def side_by_side(
    parts: Sequence[Projection], scales: Sequence[float]
) -> Callable[[Tensor], Sequence[Tensor]]:
    """Several float projections of the same rows, each times its scale, as one product."""

    def joined(weights: Sequence[Tensor]) -> Tensor:
        scaled = [w if s == 1 else w * s for w, s in zip(weights, scales, strict=True)]
        return ops.cast(ops.concatenate(scaled, axis=-1), parts[0].compute_dtype)

    kernel = joined([part.kernel for part in parts])
    bias = joined([part.bias for part in parts]) if parts[0].use_bias else None
    ends = np.cumsum([part.units for part in parts[:-1]]).tolist()
    return lambda rows: ops.split(kernels.affine(rows, kernel, bias), ends, axis=1)
