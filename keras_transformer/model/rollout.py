"""A forecaster, run for many steps on its own outputs."""

import warnings
from typing import Any

import keras
from keras import tree

from keras_transformer.backend.tensors import Tensor
from keras_transformer.decoding import feedback
from keras_transformer.decoding.replay.graph import Graph, calls_behind
from keras_transformer.decoding.replay.nested import holds_values, opened
from keras_transformer.errors import DecodingWarning, InputError, check_positive
from keras_transformer.layers.base import register
from keras_transformer.model.subclassed import graph_of
from keras_transformer.model.wiring import Choice, Wiring

MOST_STEPS = 100_000


@register
class Rollout(keras.Model):
    """Continues a sequence of floats, by feeding a model's last output back through the cache.

    It takes the model's inputs, with a target of any length from 1 on, and returns
    `[batch, steps, features]`. The first step is the model's output at the target's last position.
    The two share their weights.

    Args:
        model: Any Keras model from a target, `[batch, time, features]`, and any other inputs, to
            its next values in that shape.
        steps: How many to add, up to 100,000.
        target: The name or position of that input. By default, the one named `target`, the only
            one, or the one that attends to another.
        output: The name or position of the output to feed back, if there are several.
    """

    def __init__(
        self,
        model: keras.Model,
        steps: int,
        *,
        target: Choice = None,
        output: Choice = None,
        **kwargs: Any,
    ) -> None:
        check_positive(steps=steps)
        if steps > MOST_STEPS:
            raise InputError(f"`steps` may be {MOST_STEPS:,} at most. Received: {steps:,}")
        loop = _Loop(model, steps, target, output)
        inputs = loop.fresh_inputs()
        super().__init__(inputs, loop(tree.flatten(inputs)), **kwargs)
        self.steps, self._choices = steps, {"target": target, "output": output}

    @property
    def model(self) -> keras.Model:
        return self.layers[-1].model

    def get_config(self) -> dict[str, Any]:
        model = keras.saving.serialize_keras_object(self.model)
        return {"name": self.name, "model": model, "steps": self.steps, **self._choices}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Rollout":
        model = keras.saving.deserialize_keras_object(config["model"], custom_objects)
        return cls(**config | {"model": model})


class _Roles(Wiring):
    """Only the target has a role. Any number of other inputs are computed on once."""

    target_rank = 3

    def _source(self) -> None:
        return None

    def _check_names(self) -> None:
        if "target" in self._inputs and self.target_name != "target":
            raise InputError("The input named 'target' must be the target. Rename it.")


class _Loop(keras.Layer):
    def __init__(self, model: keras.Model, steps: int, target: Choice, output: Choice) -> None:
        super().__init__(name="feedback", autocast=False)
        self.model, self.steps, self.supports_masking = model, steps, True
        is_stack = isinstance(model, keras.Sequential) and model.built
        inputs, outputs = (model.inputs[0], model.outputs[0]) if is_stack else graph_of(model)
        roles = _Roles(inputs, outputs, target=target, logits=output)
        result = tree.flatten(outputs)[roles.logits_index]
        calls = list(calls_behind(result, set(map(id, roles.inputs.values()))))
        self._roles, self._outline = roles, Graph(roles.inputs, calls, result)
        if result.shape[-1] != (wanted := self._outline.target.shape[-1]):
            raise InputError(
                f"To be fed back, the output needs the {wanted} features of the target "
                f"'{roles.target_name}'. Received shape: {result.shape}"
            )
        self._graph = opened(self._outline)
        self._slow = feedback.why_not_cacheable(model, self._outline, self._graph)
        if self._slow:
            message = f"Rolling out without a cache, which is correct but slow: {self._slow}."
            warnings.warn(message, DecodingWarning, stacklevel=2)
        self.built = True

    def fresh_inputs(self) -> Any:
        def like(role: str, x: keras.KerasTensor) -> keras.KerasTensor:
            shape = (None, x.shape[2]) if role == "target" else x.shape[1:]
            name = self._roles.target_name if role == "target" else role
            return keras.Input(shape, dtype=x.dtype, name=name)

        return self._roles.as_declared(
            {role: like(role, x) for role, x in self._roles.inputs.items()}
        )

    def call(self, inputs: list[Tensor]) -> Tensor:
        source = dict(zip(self._outline.inputs, inputs, strict=True))
        if (target := source.pop("target")).shape[1] == 0:
            raise InputError("The target needs at least one position to go on from.")
        if self._slow:
            return feedback.without_cache(self._outline, source, target, self.steps)
        graph = opened(self._outline) if holds_values(self._graph.calls) else self._graph
        return feedback.with_cache(graph, source, target, self.steps)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None

    def compute_output_spec(self, inputs: list[Tensor]) -> keras.KerasTensor:
        return keras.KerasTensor((None, self.steps, self._outline.vocab_size), "float32")
