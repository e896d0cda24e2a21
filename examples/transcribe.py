"""A seq2seq model of your own on float features: names the notes in a noisy spectrogram."""

import keras
import numpy as np

import keras_transformer as kt

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

NOTES, FIRST_NOTE_ID, START, END = "CDEFGAB", 4, 2, 3


def recording() -> tuple[np.ndarray, list[int]]:
    """Two to four notes, each held for two frames; and their ids."""
    notes = rng.integers(len(NOTES), size=rng.integers(2, 5))
    frames = np.eye(len(NOTES))[notes.repeat(2)]
    return frames + rng.normal(0, 0.1, frames.shape), [*(notes + FIRST_NOTE_ID), END]


frames, labels = zip(*(recording() for _ in range(2100)), strict=True)
frames = keras.utils.pad_sequences(frames, padding="post", dtype="float32")
shifted = keras.utils.pad_sequences([[START, *ids[:-1]] for ids in labels], padding="post")
labels = keras.utils.pad_sequences(labels, padding="post")

source = keras.Input((None, len(NOTES)), name="source")
target = keras.Input((None,), dtype="int32", name="target")
heard = keras.layers.Dense(32)(keras.layers.Masking()(source))  # Frames of zeros are padding.
memory = kt.EncoderBlock(num_heads=4, ff_dim=64, dropout=0.0)(kt.PositionEncoding()(heard))
embed = kt.PositionalEmbedding(FIRST_NOTE_ID + len(NOTES), d_model=32)
hidden = kt.DecoderBlock(num_heads=4, ff_dim=64, dropout=0.0)(embed(target), memory)
model = kt.Seq2Seq({"source": source, "target": target}, embed(hidden, reverse=True))

model.compile(keras.optimizers.Adam(kt.WarmupSchedule(peak=1e-2, warmup_steps=100)))
model.fit({"source": frames[100:], "target": shifted[100:]}, labels[100:], epochs=15, verbose=0)

found = model.generate(frames[:100], beam_size=4, max_length=labels.shape[1]).tokens[:, 0]
accuracy = (found == labels[:100]).all(axis=1).mean()
print("Heard:", *(NOTES[token - FIRST_NOTE_ID] for token in found[0] if token >= FIRST_NOTE_ID))
print(f"Unseen recordings transcribed exactly: {accuracy:.0%}")
