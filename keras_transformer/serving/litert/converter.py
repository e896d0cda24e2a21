"""From a model's cached step to a LiteRT file with two signatures, `encode` and `step`.

A step holds on to what the encoder computed, in whatever form each layer chose. So the encoder and
one step are traced as one graph, which is then cut in two:

    encode:  source                                ->  memory
    step:    memory, tokens, parents, index, cache ->  log_probs, cache

The memory is every tensor that depends on the source alone and is read by the step.
"""

import re
import tempfile
from typing import Any

import numpy as np
import tensorflow as tf
from keras import tree

from keras_transformer.decoding.replay.replay import Replay
from keras_transformer.errors import InputError, cause
from keras_transformer.layers.protocol import Decoding

Named = dict[str, tf.Tensor]

_LEAST_QUANTIZED = 1024  # The converter also leaves weights of fewer numbers as they are.


class Converter:
    """For one source of those `shapes`, and `rows` hypotheses of up to `capacity` tokens."""

    def __init__(
        self, replay: Replay, shapes: dict[str, tuple[int, ...]], rows: int, capacity: int
    ) -> None:
        self._variables = [variable.value for variable in replay.model.variables]
        decoding = Decoding(1, rows, capacity, fixed_shapes=True)
        self._whole = tf.compat.v1.wrap_function(lambda: self._trace(replay, shapes, decoding), [])
        self._in_step = self._downstream(self._asked)
        self._in_encode = self._downstream(self._source) - self._in_step

    def _trace(self, replay: Replay, shapes: dict[str, Any], decoding: Decoding) -> None:
        given, rows = tf.compat.v1.placeholder, [decoding.width]
        self._source = {
            name: given(x.dtype, shapes[name]) for name, x in replay.source.inputs.items()
        }
        step = replay.step(self._source, decoding)
        self._first_cache = _numbered("cache", tree.flatten(step.empty_cache))
        cache = {name: given(x.dtype, x.shape) for name, x in self._first_cache.items()}
        tokens, parents, index = (given(tf.int32, shape) for shape in (rows, rows, [1]))
        inherited = [tf.gather(entry, parents) for entry in cache.values()]
        logits, after = step(tokens, index[0], tree.pack_sequence_as(step.empty_cache, inherited))
        self._asked = {"tokens": tokens, "parents": parents, "index": index, **cache}
        self._answered = _numbered("cache", tree.flatten(after))
        self._answered["log_probs"] = tf.nn.log_softmax(logits)

    def _downstream(self, tensors: Named) -> set[tf.Operation]:
        found = {tensor.op for tensor in tensors.values()}
        for op in self._whole.graph.get_operations():  # Each comes after those that it reads.
            if any(tensor.op in found for tensor in op.inputs):
                found.add(op)
        return found

    def convert(self, int8: bool) -> bytes:
        """The content of the file."""
        module = tf.Module()
        module.weights = self._variables
        no_gradients = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        with tempfile.TemporaryDirectory() as folder:
            tf.saved_model.save(module, folder, self._signatures(int8), no_gradients)
            converter = tf.lite.TFLiteConverter.from_saved_model(folder)
            converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
            converter.optimizations = [tf.lite.Optimize.DEFAULT] if int8 else []
            try:
                return converter.convert()
            except Exception as error:  # Its class is not public.
                raise _refusal(error) from error

    def _signatures(self, int8: bool) -> dict[str, Any]:
        ops = self._whole.graph.get_operations()
        encoded = [tensor for op in ops if op in self._in_encode for tensor in op.outputs]
        memory = _numbered("memory", [x for x in encoded if self._in_step & set(x.consumers())])
        # A client makes zeros itself. They would be stored in the file.
        cache = {name: entry for name, entry in self._first_cache.items() if not _is_zero(entry)}
        lookups = list(filter(self._is_lookup, ops)) if int8 else []
        early, late = (
            [x for x in lookups if x in part] for part in (self._in_encode, self._in_step)
        )
        return {
            "encode": self._part(self._source, memory | cache, early),
            "step": self._part(memory | self._asked, self._answered, late),
        }

    def _is_lookup(self, op: tf.Operation) -> bool:
        """Whether it takes rows from a large table that depends on no input."""
        if op.type != "GatherV2" or tf.get_static_value(op.inputs[2]) != 0:
            return False
        table = op.inputs[0]
        large = table.shape.rank == 2 and (table.shape.num_elements() or 0) >= _LEAST_QUANTIZED
        fixed = table.op not in self._in_encode and table.op not in self._in_step
        return large and fixed and table.dtype == tf.float32

    def _part(self, inputs: Named, outputs: Named, lookups: list[tf.Operation]) -> Any:
        """The graph between those tensors as a signature, with `lookups` made in int8 tables."""
        prune, fed = self._whole.prune, list(inputs.values())
        tables = [prune([], op.inputs[0])().numpy() for op in lookups]
        ids_of = [prune(fed, op.inputs[1]) for op in lookups]
        rest = prune(fed + [op.outputs[0] for op in lookups], outputs)

        def signature(**named: tf.Tensor) -> Named:
            given = [named[name] for name in inputs]
            return rest(*given, *map(_int8_rows, tables, (ids(*given) for ids in ids_of)))

        specs = {name: tf.TensorSpec.from_tensor(tensor, name) for name, tensor in inputs.items()}
        return tf.function(signature, autograph=False).get_concrete_function(**specs)


def _int8_rows(table: np.ndarray, ids: tf.Tensor) -> tf.Tensor:
    """`table[ids]`, stored with a scale for each row.

    The converter would give a whole table one scale, which a few large numbers make coarse.
    """
    scales = np.maximum(np.abs(table).max(axis=1) / 127, np.finfo("float32").tiny)
    stored = np.round(table / scales[:, None]).astype("int8")
    return tf.cast(tf.gather(stored, ids), tf.float32) * tf.gather(scales, ids)[..., None]


def _numbered(prefix: str, tensors: list[tf.Tensor]) -> Named:
    return {f"{prefix}_{at}": tensor for at, tensor in enumerate(tensors)}


def _is_zero(tensor: tf.Tensor) -> bool:
    value = tf.get_static_value(tensor)
    return value is not None and not value.any()


def _refusal(error: Exception) -> InputError:
    lacking = set(re.findall(r"'tf\.(\w+)' op is neither a custom op nor a flex", str(error)))
    why = f"it has no built-in op for {', '.join(sorted(lacking))}" if lacking else cause(error)
    return InputError(f"LiteRT cannot run this model: {why}. The SavedModel export can.")
