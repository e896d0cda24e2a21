import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# The models are tiny and the tests run side by side, so more threads would only spin.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import keras
import pytest

import keras_transformer as kt
from tests import support

if support.ON_TENSORFLOW:
    import tensorflow as tf

    # Two replicas for MirroredStrategy; this must come before TensorFlow's first op.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("tensorflow") and not support.ON_TENSORFLOW:
        pytest.skip("needs the TensorFlow backend")


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture(scope="session")
def mirrored():
    """One for the process: on CPUs, a second would number its all-reduces as the first did."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@pytest.fixture(scope="session")
def tokenizer():
    return kt.Tokenizer.train([text for pair in support.number_pairs(300) for text in pair], 400)


@pytest.fixture(scope="session")
def translator(tokenizer):
    """A model that has learned to translate short runs of numbers. Tests must not change it."""
    keras.utils.set_random_seed(0)
    model = kt.build_transformer(support.small_config(d_model=32), tokenizer)
    model.compile(keras.optimizers.Adam(kt.WarmupSchedule(1e-2, 40)))
    model.fit(kt.make_dataset(support.number_pairs(2000), tokenizer, 256), epochs=12, verbose=0)
    return model
