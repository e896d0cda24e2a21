"""A Session opened by TensorFlow's C++ loader, the one that TF Serving uses.

It goes through TensorFlow's stable C API, because `import tensorflow` takes longer than loading a
small model.

It imports nothing of this package, so that `verify` can run it as a script in a process that has
only what the server has: `python -P session.py JOB RESULT`, two pickle files of plain data.
"""

import contextlib
import ctypes
import functools
import importlib.util
import os
import pickle
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

# By their numbers in `TF_DataType`. Strings are arrays of `bytes` objects.
DTYPES: dict[int, np.dtype] = {
    number: np.dtype(name)
    for number, name in {
        **{1: "float32", 2: "float64", 19: "float16", 10: "bool", 7: "object"},
        **{6: "int8", 5: "int16", 3: "int32", 9: "int64"},
        **{4: "uint8", 17: "uint16", 22: "uint32", 23: "uint64"},
    }.items()
}
_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}
_STRING_SIZE = 24  # of a `TF_TString`
_OUT_OF_MEMORY = 8

_P = c_void_p
_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # The result, and then the arguments.
    "NewStatus": (_P,),
    "DeleteStatus": (None, _P),
    "GetCode": (c_int, _P),
    "Message": (c_char_p, _P),
    "NewBuffer": (_P,),
    "DeleteBuffer": (None, _P),
    "LoadLibrary": (_P, c_char_p, _P),
    "NewGraph": (_P,),
    "DeleteGraph": (None, _P),
    "GraphGetOpDef": (None, _P, c_char_p, _P, _P),
    "GraphOperationByName": (_P, _P, c_char_p),
    "NewSessionOptions": (_P,),
    "DeleteSessionOptions": (None, _P),
    "SetConfig": (None, _P, c_char_p, c_size_t, _P),
    "LoadSessionFromSavedModel": (_P, _P, _P, c_char_p, _P, c_int, _P, _P, _P),
    "SessionRun": (None, _P, _P, _P, _P, c_int, _P, _P, c_int, _P, c_int, _P, _P),
    "CloseSession": (None, _P, _P),
    "DeleteSession": (None, _P, _P),
    "AllocateTensor": (_P, c_int, _P, c_int, c_size_t),
    "DeleteTensor": (None, _P),
    "TensorType": (c_int, _P),
    "NumDims": (c_int, _P),
    "Dim": (c_int64, _P, c_int),
    "TensorData": (_P, _P),
    "StringInit": (None, _P),
    "StringCopy": (None, _P, c_char_p, c_size_t),
    "StringDealloc": (None, _P),
    "StringGetDataPointer": (_P, _P),
    "StringGetSize": (c_size_t, _P),
}


class SessionError(RuntimeError):
    """TensorFlow could not load or run a graph."""


class _Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


class Session:
    """The `serve` graph of a SavedModel. Any number of threads may run it at once."""

    def __init__(self, folder: str | Path, config: bytes = b"") -> None:
        api = _api()
        self._graph = api.TF_NewGraph()
        weakref.finalize(self, api.TF_DeleteGraph, self._graph).atexit = False
        options, tags = api.TF_NewSessionOptions(), (c_char_p * 1)(b"serve")
        try:
            with _status(api) as status:
                api.TF_SetConfig(options, config, len(config), status)
            with _status(api) as status:
                self._session = api.TF_LoadSessionFromSavedModel(
                    options, None, os.fsencode(folder), tags, 1, self._graph, None, status
                )
        finally:
            api.TF_DeleteSessionOptions(options)
        weakref.finalize(self, _close, self._session).atexit = False

    def run(self, feeds: Mapping[str, np.ndarray], fetches: Sequence[str]) -> list[np.ndarray]:
        """Feeds and fetches are named as tensors are, such as `"node:0"`."""
        api, results = _api(), (c_void_p * len(fetches))()
        with contextlib.ExitStack() as stack:
            tensors = [stack.enter_context(_tensor(array)) for array in feeds.values()]
            fed = self._outputs(list(feeds)), (c_void_p * len(feeds))(*tensors), len(feeds)
            fetched = self._outputs(fetches), results, len(fetches)
            stack.callback(lambda: [api.TF_DeleteTensor(tensor) for tensor in results])
            with _status(api) as status:
                api.TF_SessionRun(self._session, None, *fed, *fetched, None, 0, None, status)
            return [_array(tensor) for tensor in results]

    def _outputs(self, tensors: Sequence[str]) -> Any:
        outputs = (_Output * len(tensors))()
        for output, tensor in zip(outputs, tensors, strict=True):
            name, _, index = tensor.partition(":")
            output.operation = _api().TF_GraphOperationByName(self._graph, name.encode())
            if not output.operation or not (index or "0").isdecimal():
                raise SessionError(f"The graph has no tensor {tensor}.")
            output.index = int(index or 0)
        return outputs


def _is_registered(op: str) -> bool:
    """Whether this process has the op: a fresh one has TensorFlow's and tensorflow-text's."""
    api = _api()
    graph, definition = api.TF_NewGraph(), api.TF_NewBuffer()
    try:
        with _status(api) as status:
            api.TF_GraphGetOpDef(graph, op.encode(), definition, status)
    except SessionError:
        return False
    finally:
        api.TF_DeleteBuffer(definition)
        api.TF_DeleteGraph(graph)
    return True


@functools.cache
def _api() -> ctypes.CDLL:
    # Only the file's ending differs between Linux and macOS.
    api = ctypes.CDLL(str(min(_folder("tensorflow").glob("libtensorflow_cc.*"))))
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(api, f"TF_{name}")
        function.restype, function.argtypes = result, arguments
    # By the paths that tensorflow-text itself uses, so that it can be imported before or after.
    for library in sorted(_folder("tensorflow_text").glob("python/ops/_*")):
        if library.suffix in (".so", ".dylib"):
            with _status(api) as status:
                api.TF_LoadLibrary(os.fsencode(library), status)
    return api


def _folder(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package!r}")
    return Path(spec.origin).parent


@contextlib.contextmanager
def _status(api: ctypes.CDLL) -> Iterator[int]:
    status = api.TF_NewStatus()
    try:
        yield status
        if code := api.TF_GetCode(status):
            kind = MemoryError if code == _OUT_OF_MEMORY else SessionError
            raise kind(api.TF_Message(status).decode(errors="replace"))
    finally:
        api.TF_DeleteStatus(status)


def _close(session: int) -> None:
    for end in (_api().TF_CloseSession, _api().TF_DeleteSession):
        with _status(_api()) as status:
            end(session, status)


@contextlib.contextmanager
def _tensor(array: np.ndarray) -> Iterator[int]:
    api, is_text = _api(), array.dtype == object
    size = array.size * (_STRING_SIZE if is_text else array.itemsize)
    shape = (c_int64 * array.ndim)(*array.shape)
    tensor = api.TF_AllocateTensor(_NUMBERS[array.dtype], shape, array.ndim, size)
    strings = _strings(tensor, array.size if is_text else 0)
    for string in strings:
        api.TF_StringInit(string)
    try:
        for string, text in zip(strings, array.flat, strict=False):
            api.TF_StringCopy(string, text, len(text))
        if size and not is_text:
            ctypes.memmove(api.TF_TensorData(tensor), array.tobytes(), size)
        yield tensor
    finally:
        for string in strings:  # A tensor made here does not own its strings.
            api.TF_StringDealloc(string)
        api.TF_DeleteTensor(tensor)


def _array(tensor: int | None) -> np.ndarray:
    api = _api()
    shape = [api.TF_Dim(tensor, axis) for axis in range(api.TF_NumDims(tensor))]
    array = np.empty(shape, DTYPES[api.TF_TensorType(tensor)])
    if array.dtype == object:
        for at, string in enumerate(_strings(tensor, array.size)):
            start, length = api.TF_StringGetDataPointer(string), api.TF_StringGetSize(string)
            array.flat[at] = ctypes.string_at(start, length)
    elif array.size:
        ctypes.memmove(array.ctypes.data, api.TF_TensorData(tensor), array.nbytes)
    return array


def _strings(tensor: int | None, count: int) -> range:
    """The addresses of a tensor's first `count` strings."""
    start = _api().TF_TensorData(tensor) or 0
    return range(start, start + count * _STRING_SIZE, _STRING_SIZE)


def _run_job(folder: str, ops: list[str], runs: list[Any], repeats: int) -> dict[str, Any]:
    """The missing ops; or the error; or each run's outputs, first seconds and later seconds."""
    if missing := [op for op in ops if not _is_registered(op)]:
        return {"missing": missing}
    try:
        session, load_seconds = _timed(Session, folder)
        firsts = [_timed(session.run, *run) for run in runs]
        later = [np.median([_timed(session.run, *x)[1] for _ in range(repeats)]) for x in runs]
    except SessionError as error:
        return {"error": str(error)}
    timed = [(*first, float(seconds)) for first, seconds in zip(firsts, later, strict=True)]
    return {"load_seconds": load_seconds, "runs": timed}


def _timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


if __name__ == "__main__":
    job, result = map(Path, sys.argv[1:])
    result.write_bytes(pickle.dumps(_run_job(*pickle.loads(job.read_bytes()))))
