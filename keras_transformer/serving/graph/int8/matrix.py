"""A matrix stored in int8, and its product through a private op of TensorFlow's.

Each column of the matrix has a scale, and so has each row of the input. The sums are of integers,
so a row's product is the same to the last bit whatever else is in its batch.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_library  # `tf.raw_ops` leaves private ops out.

from keras_transformer.errors import InputError, cause
from keras_transformer.serving.files import INT8_NEEDS, INT8_OP

_TOP = 127
_ZERO = 128  # Inputs are unsigned. Given signed ones, the op may halve the weights.
# Over a height of 1, so it changes no sum. But oneDNN picks the kernel's layout by the rows for
# each stride, and the op keeps only its first layout: any other would be made anew at every call.
_UNUSED_STRIDE = 2**16


class Int8Matrix:
    """A `Packed` for `[width, columns]` float32 numbers.

    Args:
        is_table: Its columns are looked up, so each is stored in one run.
        inputs: Some rows that it will multiply. Given them, it does so with less error.
    """

    def __init__(self, matrix: np.ndarray, is_table: bool = False, inputs: Any = None) -> None:
        balance = [] if inputs is None else [_balance(matrix, inputs)]
        matrix = matrix / balance[0][:, None] if balance else matrix
        steps, self._is_table = _steps(matrix), is_table
        values = np.rint(matrix / steps).astype("int8")
        offsets = -_ZERO * values.sum(0, dtype="float32")  # They take `_ZERO` out of the sums.
        self.variables = [
            keras.Variable(x, dtype=x.dtype.name, trainable=False, autocast=False)
            for x in (values.T if is_table else values, steps, offsets, *balance)
        ]

    def read(self) -> "Rounded":
        values, *rest = map(tf.convert_to_tensor, self.variables)
        return Rounded(self._is_table, values, *rest)

    def product(self, bias: Any = None) -> Callable[[tf.Tensor], tf.Tensor]:
        return Int8Product.of([self], bias).__call__

    def take(self, ids: tf.Tensor) -> tf.Tensor:
        return self.read().take(ids)


class Rounded(NamedTuple):
    """An `Int8Matrix` as tensors. Its numbers are `values` times `steps` and any `balance`."""

    is_table: bool
    stored: tf.Tensor
    steps: tf.Tensor
    offsets: tf.Tensor
    balance: tf.Tensor = None

    @property
    def values(self) -> tf.Tensor:
        return tf.transpose(self.stored) if self.is_table else self.stored

    def take(self, ids: tf.Tensor) -> tf.Tensor:
        rows = tf.gather(self.stored, ids, axis=0 if self.is_table else 1)
        rows = rows if self.is_table else tf.transpose(rows, [*range(1, rows.shape.rank), 0])
        rows = tf.cast(rows, tf.float32) * tf.expand_dims(tf.gather(self.steps, ids), -1)
        return rows if self.balance is None else rows * self.balance

    def whole(self) -> tf.Tensor:
        matrix = tf.cast(self.values, tf.float32) * self.steps
        return matrix if self.balance is None else matrix * self.balance[:, None]


class Int8Product(NamedTuple):
    """The function from rows to their product with some matrices, whose columns it joins."""

    kernel: tf.Tensor
    steps: tf.Tensor
    offsets: tf.Tensor
    bias: tf.Tensor
    balance: tf.Tensor

    @classmethod
    def of(cls, matrices: Sequence[Any], bias: Any) -> "Int8Product":
        read = [matrix.read() for matrix in matrices]
        columns = zip(*((x.values, x.steps, x.offsets) for x in read), strict=True)
        values, steps, offsets = (tf.concat(each, -1) for each in columns)
        kernel = tf.bitcast(tf.reshape(values, (1, 1, *values.shape)), tf.qint8)
        bias = None if bias is None else tf.cast(bias, tf.float32)
        return cls(kernel, steps / _TOP, offsets, bias, read[0].balance)

    def __call__(self, rows: tf.Tensor) -> tf.Tensor:
        floats = tf.cast(rows, tf.float32)
        floats = floats if self.balance is None else floats * self.balance
        # A row of zeros is rounded to anything, and its product then scaled to zero.
        scale = tf.reduce_max(tf.abs(floats), 1, keepdims=True)
        outputs = _sums(_rounded(floats / scale), self.kernel, self.offsets) * scale * self.steps
        outputs = outputs if self.bias is None else tf.nn.bias_add(outputs, self.bias)
        return tf.cast(outputs, rows.dtype)


def _balance(matrix: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """A factor for each feature of the inputs, by which the matrix's row is divided.

    A few huge features would leave the others of a row next to no steps. This gives a feature and
    its weights the same size (SmoothQuant: Xiao et al., 2023).
    """

    def sizes(x: np.ndarray) -> np.ndarray:
        found = np.sqrt(np.square(x, dtype="float64").mean(0))
        return np.maximum(found, max(np.median(found) / 16, 1e-12))

    return np.sqrt(sizes(matrix.T) / sizes(inputs)).astype("float32")


def _steps(matrix: np.ndarray) -> np.ndarray:
    """For each column, the value that becomes 1.

    Without VNNI, a processor adds two neighbouring products in 16 bits, and clips the sum with no
    sign of it. No sum is clipped, for any input, if no two neighbours add up to more than 128.
    """
    neighbours = np.abs(matrix[1:] + matrix[:-1]).max(0, initial=1e-30)
    return np.maximum(np.abs(matrix).max(0), neighbours) / np.float32(_TOP)


def _rounded(rows: tf.Tensor) -> tf.Tensor:
    """From -1 to 1, as `_ZERO` plus -127 to 127."""
    return tf.raw_ops.QuantizeV2(input=rows, min_range=-_ZERO / _TOP, max_range=1.0, T=tf.quint8)[0]


def _sums(rows: tf.Tensor, kernel: tf.Tensor, offsets: tf.Tensor) -> tf.Tensor:
    """`rows @ kernel + offsets`, as a convolution of size 1.

    There is a `_QuantizedMatMul`, but without VNNI, TensorFlow 2.22 takes 500 times as long on it.
    """
    _, _, width, columns = kernel.shape
    ranges = map(tf.constant, (0.0, 255.0, -127.0, 127.0))  # Each integer stands for itself.
    _, (sums, *_) = op_def_library.apply_op(
        INT8_OP,
        name="int8_product",
        host_inputs=[tf.reshape(rows, (1, 1, -1, width)), kernel, offsets, *ranges],
        Thost_outputs=[tf.qint32, tf.float32, tf.float32],
        device_inputs=[],
        Tdevice_outputs=[],
        Tinput=tf.quint8,
        Tfilter=tf.qint8,
        Tbias=tf.float32,
        Tsummand=tf.qint32,
        out_type=tf.qint32,
        fused_ops=["BiasAdd"],
        data_format="NHWC",
        strides=[1, _UNUSED_STRIDE, 1, 1],
        dilations=[1] * 4,
        padding="VALID",
        explicit_paddings=[],
        is_filter_const=True,  # It lays the kernel out on its first run, and keeps that copy.
        is_bias_const=True,
        alpha=0.0,
    )
    return tf.cast(tf.reshape(tf.bitcast(sums, tf.int32), (-1, columns)), tf.float32)


def require_the_op() -> None:
    """Refuses a machine on which the op is missing, or gets the largest sums wrong."""
    signs = np.array([[1] * 64, [-1] * 64, [1, -1] * 32], "float32")
    matrix = Int8Matrix(signs.T)
    try:
        found = tf.function(lambda rows: matrix.product()(rows), autograph=False)(signs)
    except (RuntimeError, TypeError, ValueError, tf.errors.OpError) as error:
        why = cause(error)
    else:
        if np.allclose(found, signs @ signs.T, atol=1):
            return
        why = "it gives wrong products"
    raise InputError(f"This machine cannot export in int8, which needs {INT8_NEEDS}: {why}")
