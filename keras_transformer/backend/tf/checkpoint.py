"""Reads the variables of a SavedModel without loading its graph."""

from collections.abc import Callable
from pathlib import Path

import numpy as np


def variable_reader(export: Path) -> Callable[[int], np.ndarray]:
    """Gives the value of each entry of the saved module's `weights`, by its place in that list."""
    import tensorflow as tf

    checkpoint = tf.train.load_checkpoint(str(export / "variables" / "variables"))
    return lambda place: checkpoint.get_tensor(f"weights/{place}/.ATTRIBUTES/VARIABLE_VALUE")
