"""A text classifier from `EncoderBlock`, trained and then exported for TF Serving.

The padding mask reaches Keras's own pooling layer.
"""

import itertools
import random

import keras
import numpy as np

import keras_transformer as kt

keras.utils.set_random_seed(0)

# Made-up reviews, in which "not" turns the verdict around.
things = ["film", "book", "meal", "hotel", "concert", "long journey", "new album", "last act"]
verdicts = {"good": 1, "great": 1, "lovely": 1, "bad": 0, "dull": 0, "awful": 0}
reviews = [
    (f"the {thing} was {adverb}{word}", verdicts[word] ^ ("not" in adverb))
    for thing, adverb, word in itertools.product(
        things, ["", "very ", "not ", "not very "], verdicts
    )
]
random.shuffle(reviews)
texts, labels = [text for text, _ in reviews], np.array([label for _, label in reviews])

tokenizer = kt.Tokenizer.train(texts, vocab_size=400)
ids = tokenizer(texts)

# As `keras.Sequential`, and its `fit` is also exact under a `tf.distribute` strategy.
model = kt.ExactSequential(
    [
        kt.PositionalEmbedding(tokenizer.vocab_size, d_model=32),
        kt.EncoderBlock(num_heads=4, ff_dim=64, dropout=0.0),
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile(keras.optimizers.Adam(3e-3), "binary_crossentropy", metrics=["accuracy"])
model.fit(ids[40:], labels[40:], batch_size=16, epochs=40, verbose=0)

_, accuracy = model.evaluate(ids[:40], labels[:40], verbose=0)
print(f"Accuracy on 40 unseen reviews: {accuracy:.0%}")

# The export takes raw text, as it will in the server.
version = kt.export(model, "saved_models/reviews", tokenizer=tokenizer, labels=["bad", "good"])
served = kt.ExportedModel(version).classify(["the meal was lovely", "the hotel was not very good"])
print(f"{version} answers {served}")
