"""A matrix stored in int8, and its product through oneDNN's private op.

Each row of the matrix has a scale, and so has each row of the input. The sums are of integers,
so a row's product is the same to the last bit whatever else is in its batch.
"""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_library  # `tf.raw_ops` leaves private ops out.

from keras_transformer.errors import InputError, cause
from keras_transformer.serving.files import INT8_NEEDS, INT8_OP

_TOP = 127
_ZERO = 128  # The op's inputs are unsigned.


def reach_of(rows: np.ndarray) -> np.ndarray:
    """For each row, the value that is to become 127.

    Without VNNI, a processor adds two neighbouring products in 16 bits, and clips the sum with no
    sign of it. No sum is clipped, for any input, if no two neighbours add up to more than 128.
    """
    neighbours = np.abs(rows[:, 1:] + rows[:, :-1]).max(1, initial=0)
    return np.maximum(np.maximum(np.abs(rows).max(1), neighbours), np.float32(1e-30))


class Int8Matrix:
    """A `Packed` for `[outputs, width]` float32 numbers."""

    def __init__(self, rows: np.ndarray) -> None:
        reach = reach_of(rows)
        values = np.rint(rows * (_TOP / reach[:, None])).astype("int8")
        self.variables = [
            keras.Variable(x, dtype=x.dtype.name, trainable=False, autocast=False)
            for x in (values, reach)
        ]

    def product(self, bias: tf.Tensor = None) -> Callable[[tf.Tensor], tf.Tensor]:
        values, reach = map(tf.convert_to_tensor, self.variables)
        values = tf.bitcast(values, tf.qint8)

        def multiply(rows: tf.Tensor) -> tf.Tensor:
            floats = tf.cast(rows, tf.float32)
            # A row of zeros is rounded to anything, and its product then scaled to zero.
            scale = tf.reduce_max(tf.abs(floats), 1, keepdims=True)
            outputs = _product(_rounded(floats / scale), values, reach) * scale
            if bias is not None:
                outputs += tf.cast(bias, tf.float32)
            return tf.cast(outputs, rows.dtype)

        return multiply

    def take(self, ids: tf.Tensor) -> tf.Tensor:
        return _widened(*(tf.gather(variable, ids) for variable in self.variables))

    def whole(self) -> tf.Tensor:
        return _widened(*map(tf.convert_to_tensor, self.variables))


def _widened(values: tf.Tensor, reach: tf.Tensor) -> tf.Tensor:
    return tf.cast(values, tf.float32) * tf.expand_dims(reach / _TOP, -1)


def _rounded(rows: tf.Tensor) -> tf.Tensor:
    """From -1 to 1, as -127 to 127."""
    return tf.raw_ops.QuantizeV2(
        input=rows,
        min_range=-1.0,
        max_range=1.0,
        T=tf.qint8,
        mode="SCALED",
        round_mode="HALF_TO_EVEN",
        narrow_range=True,
    ).output


def _product(rows: tf.Tensor, values: tf.Tensor, reach: tf.Tensor) -> tf.Tensor:
    """`rows / 127` times the transpose of `values * reach / 127`."""
    # Of each range it reads only the larger magnitude. It keeps its compiled code by the address
    # of `reach`, which must therefore be the variable's own buffer, and no result of another op.
    ranges = [tf.constant(1.0), tf.constant(1.0), reach, reach]
    _, (product,) = op_def_library.apply_op(
        INT8_OP,
        name="int8_product",
        host_inputs=[rows, values, tf.zeros(values.shape[0]), *ranges],
        Thost_outputs=[tf.float32],
        device_inputs=[],
        Tdevice_outputs=[],
        **dict.fromkeys(["T1", "T2"], tf.qint8),
        **dict.fromkeys(["Tbias", "U", "Tout"], tf.float32),
        **dict.fromkeys(["input_quant_mode", "output_quant_mode"], "SCALED"),
        fused_ops=["BiasAdd", "Dequantize"],
        transpose_a=False,
        transpose_b=True,
        is_weight_const=True,
        is_bias_const=True,
        leakyrelu_alpha=0.2,
    )
    product.set_shape([rows.shape[0], values.shape[0]])
    return product


def require_the_op() -> None:
    """Refuses a machine on which the op is missing, or gets the largest sums wrong."""
    signs = np.array([[1] * 64, [-1] * 64, [1, -1] * 32], "float32")
    matrix = Int8Matrix(signs)
    try:
        found = tf.function(lambda rows: matrix.product()(rows), autograph=False)(signs)
    except (RuntimeError, TypeError, ValueError, tf.errors.OpError) as error:
        why = cause(error)
    else:
        if np.allclose(found, signs @ signs.T, atol=1):
            return
        why = "it gives wrong products"
    raise InputError(f"This machine cannot export in int8, which needs {INT8_NEEDS}: {why}")
