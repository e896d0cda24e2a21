"""Tensors that an export computes once, after its loader has restored the variables."""

import functools
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf


class Prepared(tf.saved_model.experimental.TrackableResource):
    """What `make` gives: a nest of tensors, which may also hold plain values.

    They lie in one container. It copies nothing, and goes through a graph's functions and loops as
    a single tensor, where each of a block's weights would need ops of its own.
    """

    def __init__(self, make: Callable[[], Any], device: str = "") -> None:
        def tensors() -> list[tf.Tensor]:
            self._nest = make()
            return list(filter(tf.is_tensor, tf.nest.flatten(self._nest)))

        with tf.init_scope():  # It may be made in the middle of a trace.
            super().__init__(device)
            self._name = f"prepared_{uuid.uuid4().hex}"
            self._make = tf.function(tensors, autograph=False).get_concrete_function()
            _ = self.resource_handle

    def _create_resource(self) -> tf.Tensor:
        return tf.raw_ops.VarHandleOp(dtype=tf.variant, shape=[], shared_name=self._name)

    def _initialize(self) -> tf.Operation:
        container = tf.raw_ops.OptionalFromValue(components=self._make())
        return tf.raw_ops.AssignVariableOp(resource=self.resource_handle, value=container)

    def _trackable_children(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """With what it is made from, for whoever saves it again as a part of their own model."""
        sources = {f"source_{at}": x for at, x in enumerate(self._make.variables)}
        return super()._trackable_children(*args, **kwargs) | sources

    def read(self) -> tf.Tensor:
        """The container."""
        return tf.raw_ops.ReadVariableOp(resource=self.resource_handle, dtype=tf.variant)

    def opened(self, container: tf.Tensor) -> Any:
        made = self._make.structured_outputs
        types, shapes = [x.dtype for x in made], [x.shape for x in made]
        values = iter(
            tf.raw_ops.OptionalGetValue(
                optional=container, output_types=types, output_shapes=shapes
            )
        )
        return tf.nest.map_structure(lambda x: next(values) if tf.is_tensor(x) else x, self._nest)


class Releaser(tf.saved_model.experimental.TrackableResource):
    """Frees the containers once Python has dropped it. A server frees them with its Session.

    No `Prepared` may do that itself. Python drops it while a signature may still be in use, and
    drops a copy of it each time that it is saved again.
    """

    def __init__(self, parts: Iterable[Any]) -> None:
        super().__init__()
        self._handles = [x.resource_handle for x in parts if isinstance(x, Prepared)]

    def _create_resource(self) -> tf.Tensor:
        return tf.constant(0)  # It has none of its own.

    def _destroy_resource(self) -> None:
        for handle in self._handles:
            tf.raw_ops.DestroyResourceOp(resource=handle, ignore_lookup_error=True)


def leave_to_signatures(name: str, object_graph: Any) -> None:
    """Has each signature hold the root's child of that name, in place of the root.

    Once loaded, the child lives as long as any of them, and saving does not find it.
    """
    root, nodes = object_graph.nodes[0], object_graph.nodes
    children = {child.local_name: child for child in root.children}
    for signature in nodes[children["signatures"].node_id].children:
        nodes[signature.node_id].children.append(children[name])
    root.children.remove(children[name])


def reader(used: list[Prepared]) -> Callable[[Prepared], Any]:
    """Gives a `Prepared`'s nest, in the graph that is being traced now or in any inside it.

    Each is opened where it is used. If it is, it is read here, and added to the list.
    """
    outer = tf.compat.v1.get_default_graph()

    @functools.cache
    def container(prepared: Prepared) -> tf.Tensor:
        used.extend({prepared} - {*used})
        with outer.as_default():
            return prepared.read()

    @functools.cache
    def opened(prepared: Prepared, graph: tf.Graph) -> Any:
        return prepared.opened(container(prepared))

    return lambda prepared: opened(prepared, tf.compat.v1.get_default_graph())
