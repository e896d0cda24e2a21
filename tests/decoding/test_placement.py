"""Where a search step's tensors would lie on a GPU, by the kernels that TensorFlow has for one."""

import functools

import numpy as np
import pytest

import keras_transformer as kt
from tests import support

if not support.ON_TENSORFLOW:
    pytest.skip("needs the TensorFlow backend", allow_module_level=True)

import tensorflow as tf
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

from keras_transformer.backend.tf import loops


@functools.cache
def gpu_kernels(kind):
    kernels = get_registered_kernels_for_op(kind).kernel
    return [k for device in ("GPU", "DEFAULT") for k in kernels if k.device_type == device]


if not any(kernel.device_type == "GPU" for kernel in gpu_kernels("MatMul")):
    pytest.skip("This build of TensorFlow has no GPU kernels", allow_module_level=True)


def on_host(op, arguments):
    """For each of the op's inputs or outputs, whether it is in the host's memory."""
    attrs = op.node_def.attr
    fits = (
        kernel
        for kernel in gpu_kernels(op.type)
        if all(attrs[c.name].type in c.allowed_values.list.type for c in kernel.constraint)
    )
    kernel = next(fits, None)
    return [
        kernel is None or argument.name in kernel.host_memory_arg
        for argument in arguments
        for _ in range(attrs[argument.number_attr].i if argument.number_attr else 1)
    ]


def waits(graph):
    """The tensors that the device computes and the host reads. A function's int32s are there."""

    def is_on_device(tensor):
        op = tensor.op
        if op.type in ("Const", "Placeholder"):
            return op.type == "Placeholder" and tensor.dtype not in (tf.int32, tf.resource)
        return not on_host(op, op.op_def.output_arg)[tensor.value_index]

    read = [x for x in graph.outputs if x.dtype == tf.int32]
    needed, pending = set(), [x.op for x in graph.outputs]
    while pending:
        if (op := pending.pop()) not in needed:
            needed.add(op)
            pending += [x.op for x in op.inputs]
            hosts = on_host(op, op.op_def.input_arg)
            read += [x for x, host in zip(op.inputs, hosts, strict=True) if host]
    return sorted({x.name for x in read if is_on_device(x)})


def test_the_check_sees_arithmetic_on_int32():
    def halved(dtype):
        function = tf.function(lambda x: tf.gather(x, tf.cast(tf.math.top_k(x)[1], dtype) // 2))
        return function.get_concrete_function(tf.TensorSpec([4])).graph

    assert waits(halved(tf.int32)) == ["TopKV2:1"]
    assert waits(halved(tf.int64)) == []


@pytest.mark.parametrize(
    ("positions", "options"),
    [
        ("sinusoidal", {"beam_size": 4}),
        ("relative", {"beam_size": 1}),
        ("rotary", {"beam_size": 1, "top_k": 5, "top_p": 0.9}),
        ("learned", {"beam_size": 2, "no_repeat_ngram_size": 2, "stop": ["b"], "prefix": [[5]]}),
    ],
)
def test_no_op_of_a_step_waits_for_the_gpu(positions, options, tokenizer, monkeypatch):
    traced, pack = [], loops.with_packed_captures
    monkeypatch.setattr(loops, "with_packed_captures", lambda f: traced.append(f) or pack(f))
    model = kt.build_transformer(support.small_config(positions=positions), tokenizer)
    model.generate(np.array([[5, 6, 3]]), max_length=3, **options)
    step = next(f.graph for f in traced if "TopKV2" in {x.type for x in f.graph.get_operations()})
    assert waits(step) == []
