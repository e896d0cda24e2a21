"""Imports Whisper, exports it for TF Serving, and has the export transcribe WAV files.

python examples/speech.py a.wav b.wav
"""

import sys

import keras_transformer as kt

model = kt.import_pretrained("openai/whisper-tiny")
version = kt.export(model, "saved_models/whisper", signatures=[])

texts = kt.ExportedModel(version).transcribe(sys.argv[1:])
for name, text in zip(sys.argv[1:], texts, strict=True):
    print(f"{name}: {text}")
