"""Three ways to run Whisper, each from a WAV file's bytes to text. Each imports only its own."""

import io
import wave
from pathlib import Path
from typing import Any

import numpy as np
from harness import THREADS


class Converter:
    def __init__(self, checkpoint: str, search: dict[str, Any]) -> None:
        self._checkpoint, self._search = checkpoint, search

    def export(self, path: Path) -> None:
        import keras_transformer as kt

        kt.export(kt.import_pretrained(self._checkpoint), path, signatures=[], **self._search)

    def ctranslate2(self, path: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(self._checkpoint).convert(str(path))


class Export:
    def __init__(self, path: Path) -> None:
        import keras_transformer as kt

        self._exported = kt.ExportedModel(path)

    def transcribe(self, files: list[bytes]) -> list[str]:
        return [self._exported(audio=[file])["text"][0].decode() for file in files]


class _Peer:
    def __init__(self, checkpoint: str, search: dict[str, Any]) -> None:
        import torch
        import transformers

        torch.set_num_threads(THREADS)
        self._processor = transformers.AutoProcessor.from_pretrained(checkpoint)
        self._beam_size, self._language = search["beam_size"], search["language"]

    def transcribe(self, files: list[bytes]) -> list[str]:
        found = (self._ids(self._features(file)) for file in files)
        return [self._processor.decode(ids, skip_special_tokens=True).strip() for ids in found]

    def _features(self, file: bytes) -> Any:
        with wave.open(io.BytesIO(file)) as reader:
            samples = np.frombuffer(reader.readframes(-1), "<i2").astype("float32") / 2**15
        return self._processor(samples, sampling_rate=16_000, return_tensors="pt").input_features

    def _ids(self, features: Any) -> list[int]:
        raise NotImplementedError


class Transformers(_Peer):
    def __init__(self, checkpoint: str, search: dict[str, Any]) -> None:
        import transformers

        super().__init__(checkpoint, search)
        self._model = transformers.WhisperForConditionalGeneration.from_pretrained(checkpoint)

    def _ids(self, features: Any) -> list[int]:
        found = self._model.generate(features, num_beams=self._beam_size, language=self._language)
        return found[0].tolist()


class CTranslate2(_Peer):
    def __init__(self, checkpoint: str, search: dict[str, Any], folder: Path) -> None:
        import ctranslate2

        super().__init__(checkpoint, search)
        self._view = ctranslate2.StorageView.from_array
        self._model = ctranslate2.models.Whisper(
            str(folder), compute_type="float32", intra_threads=THREADS
        )

    def _ids(self, features: Any) -> list[int]:
        memory = self._model.encode(self._view(np.ascontiguousarray(features.numpy())))
        language = self._language and f"<|{self._language}|>"
        language = language or self._model.detect_language(memory)[0][0][0]
        prompt = ["<|startoftranscript|>", language, "<|transcribe|>", "<|notimestamps|>"]
        return self._model.generate(memory, [prompt], beam_size=self._beam_size)[0].sequences_ids[0]
