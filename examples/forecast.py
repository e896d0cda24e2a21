"""A forecaster, which reads 48 values of a noisy wave and writes the next 12.

It trains with plain Keras, on the true values so far. `Rollout` then feeds it its own.
"""

import keras
import numpy as np

import keras_transformer as kt

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

PAST, STEPS, WIDTH = 48, 12, 32
periods, phases = rng.uniform(10, 30, (4000, 1, 1)), rng.random((4000, 1, 1))
waves = np.sin(2 * np.pi * (np.arange(PAST + STEPS)[:, None] / periods + phases))
waves = (waves + rng.normal(0, 0.05, waves.shape)).astype("float32")  # [series, time, 1]
unseen, seen = waves[:200], waves[200:]


def embed(values: keras.KerasTensor) -> keras.KerasTensor:
    return kt.PositionEncoding()(keras.layers.Dense(WIDTH)(values))


source, target = keras.Input((None, 4), name="source"), keras.Input((None, 1), name="target")
memory = kt.EncoderBlock(4, 2 * WIDTH, dropout=0.0)(embed(source))
hidden = kt.DecoderBlock(4, 2 * WIDTH, dropout=0.0)(embed(target), memory)
model = keras.Model({"source": source, "target": target}, keras.layers.Dense(1)(hidden))


def inputs(series: np.ndarray, known: int) -> dict[str, np.ndarray]:
    """The encoder reads four values at each position. The target opens with the last of them."""
    past = series[:, :PAST].reshape(len(series), -1, 4)
    return {"source": past, "target": series[:, PAST - 1 : PAST - 1 + known]}


model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(5e-3, 912)), "mse")
model.fit(inputs(seen, known=STEPS), seen[:, PAST:], batch_size=50, epochs=12, verbose=0)

future = kt.Rollout(model, STEPS).predict(inputs(unseen, known=1), batch_size=200, verbose=0)
error = np.abs(future - unseen[:, PAST:]).mean()
naive_error = np.abs(unseen[:, PAST - 1 : PAST] - unseen[:, PAST:]).mean()
print(f"Mean error over {STEPS} steps: {error:.2f}. Repeating the last value: {naive_error:.2f}")
