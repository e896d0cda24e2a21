"""Gradients on any backend."""

import keras
from keras import ops, tree

from tests.support import numpy


def outputs_and_gradients(layer, function, *arrays, compiled=None):
    """`function(*arrays)`, then the gradients of a loss on it for the arrays and the weights.

    On TensorFlow, `compiled` traces it for any batch size and length, with XLA if it is True.
    """
    weights, backend = layer.trainable_weights, keras.backend.backend()
    tensors = list(map(ops.convert_to_tensor, arrays))

    def loss_of(outputs):
        return ops.sum(ops.sin(outputs))

    if backend == "jax":
        import jax

        def pure(tensors, values):
            with keras.StatelessScope(list(zip(weights, values, strict=True))):
                outputs = function(*tensors)
            return loss_of(outputs), outputs

        found = jax.jit(jax.grad(pure, (0, 1), has_aux=True))(tensors, [w.value for w in weights])
        return list(map(numpy, tree.flatten(found[::-1])))
    if backend == "torch":
        import torch

        outputs = function(*(x.requires_grad_() for x in tensors))
        found = torch.autograd.grad(loss_of(outputs), [*tensors, *(w.value for w in weights)])
        return list(map(numpy, [outputs, *found]))
    import tensorflow as tf

    def run(*tensors):
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            outputs = function(*tensors)
            loss = loss_of(outputs)
        return [outputs, *map(tf.convert_to_tensor, tape.gradient(loss, [*tensors, *weights]))]

    if compiled is not None:
        specs = [
            tf.TensorSpec([None, None, x.shape[2]] if x.ndim == 3 else x.shape) for x in arrays
        ]
        run = tf.function(run, specs, autograph=False, jit_compile=compiled)
    return list(map(numpy, run(*tensors)))
