"""A small decoder-only language model, with rotary positions, RMS normalization and SwiGLU."""

import keras

import keras_transformer as kt

keras.utils.set_random_seed(0)

days = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
texts = [
    f"{opening} {day} {verb} {days[(at + offset) % 7]}"
    for at, day in enumerate(days)
    for opening, verb, offset in [("after", "comes", 1), ("the day before", "is", -1)]
]
tokenizer = kt.Tokenizer.train(texts, vocab_size=400)
rows = tokenizer.encode(texts)
shifted = keras.utils.pad_sequences([[tokenizer.start_id, *row] for row in rows], padding="post")
labels = keras.utils.pad_sequences([[*row, tokenizer.end_id] for row in rows], padding="post")

target = keras.Input((None,), dtype="int32", name="target")
embed = kt.TokenEmbedding(tokenizer.vocab_size, d_model=32)
block = kt.DecoderBlock(
    num_heads=4,
    ff_dim=64,
    dropout=0.0,
    norm_first=True,
    normalization="rms",
    activation="swiglu",
    rotary_base=10_000.0,
    use_bias=False,
)
logits = embed(kt.RMSNormalization()(block(embed(target))), reverse=True)
model = kt.Seq2Seq({"target": target}, logits, tokenizer=tokenizer)

model.compile(keras.optimizers.Adam(1e-2))
model.fit({"target": shifted.repeat(32, axis=0)}, labels.repeat(32, axis=0), epochs=15, verbose=0)

prompts = ["after Friday", "the day before Monday is"]
continuations = model.translate(prompts, temperature=0.5, top_p=0.9, seed=0)
for prompt, continuation in zip(prompts, continuations, strict=True):
    print(f"{prompt} ... {continuation}")
