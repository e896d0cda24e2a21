"""One classifier in each form that Keras has. As a program, trains saved ones on two replicas."""

import sys

import keras
import numpy as np

import keras_transformer as kt

IDS = np.array([[5, 6, 7, 8], [9, 4, 0, 0], [7, 0, 0, 0]], "int32")  # Split as 2 rows and 1.
LABELS = np.array([0, 1, 1])


def layers():
    embed, pool = kt.PositionalEmbedding(11, 4), keras.layers.GlobalAveragePooling1D()
    return [embed, pool, keras.layers.Dense(1, "sigmoid")]


def functional(kind):
    ids = x = keras.Input((None,), dtype="int32")
    for layer in layers():
        x = layer(x)
    return kind(ids, x)


@keras.saving.register_keras_serializable("tests")
class Subclassed(kt.ExactFit, keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embed, self.pool, self.head = layers()

    def call(self, ids):
        return self.head(self.pool(self.embed(ids)))


def fitted(model):
    model.fit(IDS, LABELS, shuffle=False, verbose=0)
    return model.get_weights()


if __name__ == "__main__":
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    for path in sys.argv[1:]:
        with strategy.scope():
            loaded = keras.saving.load_model(path)
        np.savez(f"{path}.npz", *fitted(loaded))
