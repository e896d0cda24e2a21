"""A Vision Transformer, which tells whether two squares in a noisy picture are equally bright.

No patch can tell that alone, so the patches have to attend to each other.
"""

import keras
import numpy as np

import keras_transformer as kt

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

SIDE, PATCH, WIDTH = 16, 4, 32
images = rng.normal(0, 0.1, (3000, SIDE, SIDE, 1)).astype("float32")
shades = rng.choice([-1, 1], (len(images), 2))
for image, (upper, lower) in zip(images, shades, strict=True):
    for top, shade in ((rng.integers(0, 6), upper), (rng.integers(8, 14), lower)):
        left = rng.integers(0, SIDE - 2)
        image[top : top + 3, left : left + 3] += shade
labels = shades[:, 0] == shades[:, 1]

patches = (SIDE // PATCH) ** 2
model = keras.Sequential(
    [
        keras.Input((SIDE, SIDE, 1)),
        keras.layers.Conv2D(WIDTH, PATCH, strides=PATCH),
        keras.layers.Reshape((patches, WIDTH)),
        kt.PositionEncoding("learned", max_length=patches),
        *(kt.EncoderBlock(4, 2 * WIDTH, 0.0, norm_first=True, activation="gelu") for _ in range(2)),
        keras.layers.LayerNormalization(),
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile(keras.optimizers.Adam(2e-3), "binary_crossentropy", metrics=["accuracy"])
model.fit(images[300:], labels[300:], batch_size=50, epochs=6, verbose=0)

_, accuracy = model.evaluate(images[:300], labels[:300], batch_size=50, verbose=0)
print(f"Accuracy on 300 unseen pictures: {accuracy:.0%}")
