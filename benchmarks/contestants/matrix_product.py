"""The machine's rate on large float32 matrix products, which no training step can pass."""

import numpy as np

_SIZE, _REPEATS = 2048, 4


class Product:
    def __init__(self) -> None:
        self._matrices = np.random.default_rng(0).random((3, _SIZE, _SIZE), "float32")

    def multiply(self) -> int:
        """Returns the number of operations."""
        left, right, result = self._matrices
        for _ in range(_REPEATS):
            np.matmul(left, right, out=result)
        return _REPEATS * 2 * _SIZE**3
