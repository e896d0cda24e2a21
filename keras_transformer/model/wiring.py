"""Works out which of a model's inputs are the source and the target, and which output the logits.

The rest of the package knows the inputs by their roles, "source" and "target", whatever the user
called them.
"""

import functools
import inspect
from typing import Any

import keras
from keras import tree

from keras_transformer.backend.tensors import is_float
from keras_transformer.decoding.replay.graph import Call, calls_after, producer, symbolic_in
from keras_transformer.decoding.replay.inputs import first_embedding, table_size
from keras_transformer.decoding.replay.nested import opened_calls
from keras_transformer.errors import InputError
from keras_transformer.layers.attention import MultiHeadAttention
from keras_transformer.layers.blocks import DecoderBlock
from keras_transformer.model.assets import TextAssets

Choice = str | int | None  # An input or an output, by its name or key, or by its position.

_ATTENDING = (DecoderBlock, MultiHeadAttention, keras.layers.MultiHeadAttention)


class Wiring:
    """The roles in one graph. What neither a choice nor a name settles is read off the calls.

    Attributes:
        source_name, target_name: The user's names for these inputs; None without a source.
        logits_index: The place of the logits among the flattened outputs.
    """

    target_rank = 2  # [batch, time] of ids

    def __init__(
        self,
        inputs: Any,
        outputs: Any,
        source: Choice = None,
        target: Choice = None,
        logits: Choice = None,
    ) -> None:
        self._structure, self._inputs = inputs, dict(_named("inputs", inputs))
        self._outputs = tree.flatten(outputs)
        self._output_names = [name for name, _ in _named("outputs", outputs)]
        if earlier := self._earlier_assets():
            index, assets = earlier
            logits = index if logits is None else logits
            if source is target is None and assets.target_name in self._inputs:
                source, target = assets.source_name, assets.target_name
        source = _chosen("source", source, list(self._inputs))
        self.target_name = _chosen("target", target, list(self._inputs)) or self._target(source)
        if len(shape := self._inputs[self.target_name].shape) != self.target_rank:
            raise InputError(
                "`Seq2Seq` takes a target of ids, [batch, time], and `Rollout` one of floats, "
                f"[batch, time, features]. Received: '{self.target_name}' of shape {shape}"
            )
        self.source_name = source or self._source()
        self._check_names()
        self.logits_index = self._logits_index(logits)

    @property
    def inputs(self) -> dict[str, keras.KerasTensor]:
        """By role. Further inputs keep their names."""
        return {self._role(name): tensor for name, tensor in self._inputs.items()}

    @property
    def is_renamed(self) -> bool:
        return self.inputs.keys() != self._inputs.keys()

    def by_role(self, batch: Any) -> dict[str, Any]:
        """A batch in any form that the model takes, as a dict."""
        if isinstance(batch, dict):
            return {self._role(name): part for name, part in batch.items()}
        parts = batch if isinstance(batch, list | tuple) else [batch]
        return dict(zip(self.inputs, parts, strict=False))

    def as_declared(self, batch: dict[str, Any]) -> Any:
        """A batch by role, in the structure of the model's own inputs."""
        return tree.pack_sequence_as(self._structure, [batch[role] for role in self.inputs])

    def _role(self, name: str) -> str:
        return {self.source_name: "source", self.target_name: "target"}.get(name, name)

    def _earlier_assets(self) -> tuple[int, TextAssets] | None:
        """The outputs of a `Seq2Seq`, also one that is being loaded, carry its choices."""
        layers = enumerate(producer(output).operation for output in self._outputs)
        return next(((at, layer) for at, layer in layers if isinstance(layer, TextAssets)), None)

    @functools.cached_property
    def _opened(self) -> tuple[list[Call], list[keras.KerasTensor]]:
        return opened_calls(list(self._inputs.values()), self._outputs)

    def _reached_from(self, name: str) -> set[int]:
        calls = calls_after(self._inputs[name], self._opened[0])
        return {id(self._inputs[name]), *(id(x) for call in calls for x in call.outputs)}

    def _target(self, source: str | None) -> str:
        if "target" in self._inputs:
            return "target"
        names = [
            name
            for name, tensor in self._inputs.items()
            if name not in (source, "source") and tensor.dtype != "bool"
        ]
        names = [x for x in names if len(self._inputs[x].shape) == self.target_rank] or names
        if len(names) > 1:
            integers = [name for name in names if not is_float(self._inputs[name])]
            names = list(filter(self._attends_to_another_input, names)) or integers
        return self._the_only("target", names)

    def _attends_to_another_input(self, name: str) -> bool:
        """Whether the input leads to the queries of some attention, and not to its values."""
        reached = self._reached_from(name)
        calls = (call for call in self._opened[0] if isinstance(call.operation, _ATTENDING))
        return any(
            id(query) in reached and value is not None and id(value) not in reached
            for query, value in map(_query_and_value, calls)
        )

    def _source(self) -> str | None:
        names = [name for name in self._inputs if name != self.target_name]
        if not names or "source" in names:
            return "source" if names else None
        sequences = [name for name in names if len(self._inputs[name].shape) > 1]
        masks = [name for name in names if self._inputs[name].dtype == "bool" or "mask" in name]
        return self._the_only("source", [name for name in sequences if name not in masks])

    def _the_only(self, role: str, names: list[str]) -> str:
        if len(names) == 1:
            return names[0]
        closed = [
            f", as the `call` of '{call.name}' fails on symbolic tensors ({call.why_closed:.200})"
            for call in self._opened[0]
            if call.why_closed
        ]
        raise InputError(
            f"The graph does not show which input is the {role}{''.join(closed[:1])}. Give its "
            f"name or position, as in `source=0, target=1`. Received: {list(self._inputs)}"
        )

    def _check_names(self) -> None:
        roles = {"source": self.source_name, "target": self.target_name}
        if self.source_name == self.target_name:
            raise InputError(f"'{self.target_name}' cannot be both the source and the target.")
        for role, name in roles.items():
            if role in self._inputs and name != role:
                raise InputError(f"The input named '{role}' must be the {role}. Rename it.")

    def _logits_index(self, choice: Choice) -> int:
        outputs, names = self._outputs, self._output_names
        places = [at for at, x in enumerate(outputs) if len(x.shape) == 3 and x.shape[-1]]
        if choice is None and names.count("logits") == 1:
            choice = "logits"
        if choice is not None:
            places = [at for at in places if at == _position("logits", choice, names)]
        if not places:
            raise InputError(
                "The output must be logits or probabilities [batch, time, vocabulary]. "
                f"Received: {[output.shape for output in outputs]}"
            )
        if len(places) > 1:
            places = self._predicting_tokens(places)
        if len(places) != 1:
            raise InputError(
                "The graph does not show which output gives the next token. Give its name or "
                f"position, as in `logits=0`. Received: {names}"
            )
        return places[0]

    def _predicting_tokens(self, places: list[int]) -> list[int]:
        """Those outputs that follow the target; of several, those as wide as its table."""
        (calls, outputs), reached = self._opened, self._reached_from(self.target_name)
        places = [at for at in places if id(outputs[at]) in reached]
        embedding = first_embedding(calls_after(self._inputs[self.target_name], calls))
        if len(places) > 1 and embedding is not None:
            return [at for at in places if outputs[at].shape[-1] == table_size(embedding)]
        return places


def _named(what: str, nest: Any) -> list[tuple[str, keras.KerasTensor]]:
    """Each tensor under its key in a dict, or else under the name of the layer that made it."""
    flat = tree.flatten(nest)
    if not flat or len(symbolic_in(flat)) != len(flat):
        raise InputError(f"The {what} must be symbolic Keras tensors. Received: {nest!r:.200}")
    return [
        (path[-1] if path and isinstance(path[-1], str) else producer(tensor).name, tensor)
        for path, tensor in tree.flatten_with_path(nest)
    ]


def _position(argument: str, choice: str | int, names: list[str]) -> int:
    if isinstance(choice, int) and 0 <= choice < len(names):
        return choice
    if isinstance(choice, str) and names.count(choice) == 1:
        return names.index(choice)
    raise InputError(f"`{argument}` must be one of {names}, or its position. Received: {choice!r}")


def _chosen(argument: str, choice: Choice, names: list[str]) -> str | None:
    return None if choice is None else names[_position(argument, choice, names)]


def _query_and_value(call: Call) -> tuple[Any, Any]:
    bound = inspect.signature(call.operation.call).bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    query, value, *_ = *bound.arguments.values(), None
    return query, value
