"""A model in the forms that the contestants load, each made once and kept in the work folder."""

import gzip
from pathlib import Path
from typing import Any

from harness import TENSORFLOW, Worker, cache_path, package_files, progress

# The one way to search that our export, CTranslate2 and transformers all have.
SEARCH = {
    "beam_size": 4,
    "length_penalty": 1.0,
    "length_formula": "plain",
    "stop_rule": "when_full",
}

_CONVERTER = Path(__file__).parent / "contestants" / "converter.py"


class Conversions:
    """Its methods give paths, which exist once `make` has run."""

    def __init__(self, model: Path, work: Path) -> None:
        self._file = model / "model.keras" if model.is_dir() else model
        if not self._file.is_file():
            raise SystemExit(f"There is no model at {self._file}.")
        self._folder = cache_path(work, "model", [self._file])
        self._wanted: dict[Path, tuple[Any, ...]] = {}

    def facts(self) -> Path:
        """The model's shape, special ids and tokenizer."""
        return self._want("facts", [_CONVERTER])

    def export(self, **options: Any) -> Path:
        """It is made again whenever the package's code has changed."""
        return self._want("export", package_files(), {**SEARCH, **options})

    def ctranslate2(self, quantization: str) -> Path:
        return self._want("ctranslate2", package_files("serving/ctranslate2"), quantization)

    def transformers(self) -> Path:
        return self._want("transformers", [_CONVERTER, _CONVERTER.with_name("hub_format.py")])

    def _want(self, form: str, code: list[Path], *settings: Any) -> Path:
        path = cache_path(self._folder, form, code, *settings)
        self._wanted[path] = (form, *settings)
        return path

    def make(self, workers: int = 1) -> None:
        missing = [(path, job) for path, job in self._wanted.items() if not path.exists()]
        shares = [missing[at::workers] for at in range(min(workers, len(missing)))]
        for path, _ in missing:
            progress(f"making {path}")
        started = [
            Worker("Converting", "converter.Converter", TENSORFLOW, self._file) for _ in shares
        ]
        for worker, share in zip(started, shares, strict=True):
            worker.send("make", share)
        for worker in started:
            with worker:
                worker.receive()


def read_sentences(path: Path) -> list[str]:
    """The lines of a plain or gzipped file, less the blank ones."""
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return [line.strip() for line in data.decode("utf-8-sig").split("\n") if line.strip()]
