"""The whole road in Python: two text files, `model.fit`, beam search, and an export.

python examples/translate.py train.en train.de --out saved_models/en_de
"""

import argparse
import itertools

import keras_transformer as kt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source")
parser.add_argument("target")
parser.add_argument("--out", default="saved_models/translator")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--layers", type=int, default=4)
arguments = parser.parse_args()

pairs = kt.read_pairs(arguments.source, arguments.target)
recipe = kt.Recipe.preset("tiny")
tokenizer = kt.Tokenizer.train(itertools.chain.from_iterable(pairs), recipe.vocab_size)
dataset = kt.make_dataset(pairs, tokenizer, batch_tokens=recipe.batch_tokens)

layers = {"encoder_layers": arguments.layers, "decoder_layers": arguments.layers}
model = kt.build_transformer(kt.TransformerConfig.preset("tiny", **layers), tokenizer)
model.compile(optimizer=recipe.optimizer())
model.fit(dataset, epochs=arguments.epochs)

version = kt.export(model, arguments.out, beam_size=4)
print(f"Exported to {version}")

# The export needs neither the model nor the tokenizer's file.
sources = [source for source, _ in itertools.islice(pairs, 3)]
for source, output in zip(sources, kt.ExportedModel(version).translate(sources), strict=True):
    print(f"{source} -> {output}")
