"""From sentences to their normalized mean vectors. Each imports only its own library."""

from pathlib import Path

import numpy as np
from harness import THREADS

Batches = list[list[str]]


class Exporter:
    def export(self, name: str, path: Path, quantization: str | None) -> None:
        import keras_transformer as kt

        kt.export(kt.import_pretrained(name), path, signatures=[], quantization=quantization)


class Export:
    def __init__(self, path: Path) -> None:
        import keras_transformer as kt

        self._exported = kt.ExportedModel(path)

    def embed(self, batches: Batches) -> np.ndarray:
        return np.concatenate([self._exported(text=batch)["outputs"] for batch in batches])


class OnnxRuntime:
    """A batch is padded to its longest sentence, as sentence-transformers pads it."""

    def __init__(self, name: str, int8: bool) -> None:
        import onnxruntime
        import tokenizers
        from huggingface_hub import hf_hub_download

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        file = hf_hub_download(name, f"onnx/model{'_quantized' * int8}.onnx")
        self._session = onnxruntime.InferenceSession(file, options)
        self._tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
        self._tokenizer.enable_padding()
        self._tokenizer.enable_truncation(256)

    def embed(self, batches: Batches) -> np.ndarray:
        return np.concatenate(list(map(self._embed, batches)))

    def _embed(self, texts: list[str]) -> np.ndarray:
        rows = self._tokenizer.encode_batch_fast(texts)
        ids, mask = np.array([x.ids for x in rows]), np.array([x.attention_mask for x in rows])
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (tokens,) = self._session.run(None, inputs)
        sums = np.einsum("btw,bt->bw", tokens, mask.astype("float32"))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)
