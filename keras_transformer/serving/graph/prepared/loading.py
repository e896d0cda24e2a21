"""Tensors that an export computes once, after its loader has restored the variables."""

import functools
import uuid
from collections.abc import Callable
from typing import Any

import tensorflow as tf


class Prepared(tf.saved_model.experimental.TrackableResource):
    """What `make` gives: a nest of tensors, which may also hold plain values.

    They lie in one container. It copies nothing, and goes through a graph's functions and loops as
    a single tensor, where each of a block's weights would need ops of its own.
    """

    def __init__(self, make: Callable[[], Any], device: str = "") -> None:
        with tf.init_scope():  # It may be made in the middle of a trace.
            super().__init__(device)
            self._name, self._layout = f"prepared_{uuid.uuid4().hex}", _Layout(make)
            _ = self.resource_handle

    def _create_resource(self) -> tf.Tensor:
        return tf.raw_ops.VarHandleOp(dtype=tf.variant, shape=[], shared_name=self._name)

    def _initialize(self) -> tf.Operation:
        container = tf.raw_ops.OptionalFromValue(components=self._layout.make())
        return tf.raw_ops.AssignVariableOp(resource=self.resource_handle, value=container)

    def _destroy_resource(self) -> tf.Operation:
        return tf.raw_ops.DestroyResourceOp(resource=self.resource_handle, ignore_lookup_error=True)

    def read(self) -> tf.Tensor:
        """The container."""
        return tf.raw_ops.ReadVariableOp(resource=self.resource_handle, dtype=tf.variant)

    def opened(self, container: tf.Tensor) -> Any:
        return self._layout.opened(container)


class _Layout:
    """A plain object, since TensorFlow would save whatever a resource's own attributes hold."""

    def __init__(self, make: Callable[[], Any]) -> None:
        def tensors() -> list[tf.Tensor]:
            self._nest = make()
            return list(filter(tf.is_tensor, tf.nest.flatten(self._nest)))

        self.make = tf.function(tensors, autograph=False).get_concrete_function()

    def opened(self, container: tf.Tensor) -> Any:
        made = self.make.structured_outputs
        types, shapes = [x.dtype for x in made], [x.shape for x in made]
        values = iter(
            tf.raw_ops.OptionalGetValue(
                optional=container, output_types=types, output_shapes=shapes
            )
        )
        return tf.nest.map_structure(lambda x: next(values) if tf.is_tensor(x) else x, self._nest)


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
