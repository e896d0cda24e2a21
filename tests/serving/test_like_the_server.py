"""As near to TF Serving as can be run without its binary."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import keras_transformer as kt
from keras_transformer.serving.runtime import session
from keras_transformer.serving.runtime.saved_graph import read_signatures
from tests import support
from tests.serving.files import batching_of

pytestmark = [pytest.mark.slow, pytest.mark.tensorflow]

# Everything else in an export must come from TensorFlow's own kernels.
TEXT_OPS = {"SentencepieceOp", "SentencepieceTokenizeOp", "SentencepieceDetokenizeOp"}

SESSION_ONLY = """
import sys
import tensorflow as tf
from tensorflow.python.framework import op_def_registry
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

saved = SavedModel.FromString(open("1/saved_model.pb", "rb").read())
ops = {op.name for op in saved.meta_graphs[0].meta_info_def.stripped_op_list.op}
print(*sorted(op for op in ops if not op_def_registry.get(op) or "Xla" in op or "PyFunc" in op))

import tensorflow_text
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    loaded = tf.compat.v1.saved_model.load(session, ["serve"], "1")
    signature = loaded.signature_def["serving_default"]
    feed = {signature.inputs["text"].name: ["four two", "one"]}
    print(session.run(signature.outputs["text"].name, feed).tolist())
loaded = tf.saved_model.load("1")
print(loaded.signatures["n_best"](text=tf.constant(["two"]))["text"][0, 0].numpy())
assert "keras_transformer" not in sys.modules
"""

WHICH_TENSORFLOW = """
import ctypes, runpy, sys
api = runpy.run_path(sys.argv[1])["_api"]()
api.TF_Version.restype = ctypes.c_char_p
print(api.TF_Version().decode())
"""

HUGE_REQUESTS = """
import collections, json, re, sys, time
from keras_transformer_command import put_off_the_api
put_off_the_api()
from keras_transformer.serving.runtime.exported import ExportedModel

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024

exported = ExportedModel(sys.argv[1], ["serving_default"])
exported(text=["one"])
ordinary = ["one two three four five " * 4] * 4096
for texts in (["three " * 2**23], [*ordinary, "three " * 2**18], ["one two"] * 10**6):
    before, start = peak(), time.process_time()
    statuses = collections.Counter(exported(text=texts)["status"].tolist())
    print(json.dumps([statuses, time.process_time() - start, peak() - before]))
"""

KILLED_EXPORT = """
import os, signal, sys
import keras_transformer as kt
from keras_transformer.serving import publish
from tests.decoding import graphs

publish.verify_export = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)  # All is written.
kt.export(graphs.language_model(), sys.argv[1], signatures=[], beam_size=1)
"""


def package(name):
    return Path(importlib.util.find_spec(name).origin).parent


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    """Runs `loader.cc`, built against the C++ libraries in TensorFlow's wheel."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs Linux and g++")
    program, wheel = tmp_path_factory.mktemp("loader") / "loader", package("tensorflow")
    libraries = [f"-l:libtensorflow_{name}.so.2" for name in ("cc", "framework")]
    flags = [
        "-std=c++17",
        "-w",
        "-DNDEBUG",
        f"-I{wheel}/include",
        f"-L{wheel}",
        f"-Wl,-rpath,{wheel}",
    ]
    source = Path(__file__).with_name("loader.cc")
    subprocess.run(["g++", *flags, source, *libraries, "-ldl", "-o", program], check=True)
    ops = package("tensorflow_text") / "python" / "ops" / "_sentencepiece_tokenizer.so"
    return lambda folder, lines: subprocess.run(
        [program, folder, ops], input=lines, capture_output=True
    )


def test_the_servers_loader_answers_without_python_or_xla(loader, version, translator):
    done = loader(version, b"four two\n\n\xff\none\0five\n")
    assert done.returncode == 0, done.stderr
    statuses, scores, texts = zip(
        *(x.split("\t") for x in done.stdout.decode().splitlines()), strict=True
    )
    assert statuses == ("0", "1", "3", "4")
    assert (texts[0], texts[1], texts[3]) == ("vier zwei", "", "eins fünf")
    own = translator.translate_n_best(["four two"])[0][0].score
    assert float(scores[0]) == pytest.approx(own, abs=1e-4)


def test_that_loader_does_refuse_xla(loader, tmp_path):
    import tensorflow as tf

    compiled = tf.function(tf.square, jit_compile=True)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def serve(text):
        sizes = tf.strings.length(text)
        return {"text": text, "status": compiled(sizes), "score": tf.cast(sizes, tf.float32)}

    tf.saved_model.save(tf.Module(), str(tmp_path), serve)
    assert b"XLA compilation disabled" in loader(tmp_path, b"one\n").stderr


@pytest.mark.skipif("OLD_TENSORFLOW" not in os.environ, reason="`make test-slow` installs it")
def test_every_signature_answers_alike_on_tensorflow_2_20(version, exported, monkeypatch):
    from keras_transformer.serving.warm_up import read_warm_up

    monkeypatch.setenv("PYTHONPATH", os.environ["OLD_TENSORFLOW"])
    assert list(Path(os.environ["OLD_TENSORFLOW"]).glob("tensorflow_text-2.20.*"))
    assert support.python("-c", WHICH_TENSORFLOW, session.__file__).stdout.startswith("2.20.")
    old = kt.verify_export(version, repeats=1).outputs
    assert len(old) == 6
    for signature, inputs in read_warm_up(version):
        for name, array in exported(signature, **inputs).items():
            same = support.assert_close if name == "score" else np.testing.assert_array_equal
            same(old[signature][name], array)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_huge_row_and_a_huge_batch_take_bounded_time_and_memory(version):
    lines = support.python("-c", HUGE_REQUESTS, version).stdout.splitlines()
    print(*lines, sep="\n")
    statuses, seconds, megabytes = zip(*map(json.loads, lines), strict=True)
    assert statuses == ({"2": 1}, {"0": 4096, "2": 1}, {"0": 8192, "6": 10**6 - 8192})
    assert max(seconds) < 120 and max(megabytes) < 1000


def test_translating_from_an_export_imports_neither_keras_nor_tensorflow(version):
    command = ("-X", "importtime", "-m", "keras_transformer_command", "translate", version)
    done = support.python(*command, input="five two\n")
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.stdout == "fünf zwei\n" and "numpy" in imported
    assert not imported & {"tensorflow", "keras"}


def test_a_process_without_the_package_answers_through_both_of_pythons_loaders(version):
    assert not list(version.glob("assets/*"))  # The vocabulary is in the graph.
    foreign_ops, *answers = support.python(
        "-c", SESSION_ONLY, cwd=version.parent
    ).stdout.splitlines()
    assert set(foreign_ops.split()) == TEXT_OPS
    assert answers == ["[b'vier zwei', b'eins']", "b'zwei'"]
    assert b"_XlaMustCompile" not in (version / "saved_model.pb").read_bytes()


def batched(exported, signature, *requests):
    """Each request's answer, when they are joined and split again as TF Serving's batcher does."""
    sizes = [len(next(iter(request.values()))) for request in requests]
    assert sum(sizes) <= batching_of(exported.path).max_execution_batch_size.value
    merged = {name: np.concatenate([x[name] for x in requests]) for name in requests[0]}
    outputs = exported(signature, **merged)
    parts = {name: np.split(array, np.cumsum(sizes)[:-1]) for name, array in outputs.items()}
    return [{name: part[at] for name, part in parts.items()} for at in range(len(requests))]


def test_brackets_too_many_fail_their_request_and_no_later_one(exported):
    """The server checks no rank against the signature, so such a request reaches the graph."""
    assert not batching_of(exported.path).pad_variable_length_inputs, "The batcher could abort."
    signature = read_signatures(exported.path)["serving_default"]
    for text in ([[b"one"]], [[b"one", b"two"]], [[b"one"], [b"two"]]):
        feeds = {signature.inputs["text"].name: np.array(text, object)}
        with pytest.raises(session.SessionError):
            exported._session.run(feeds, list(signature.outputs.values()))
    answers = batched(exported, "serving_default", {"text": ["four two"]}, {"text": ["", "one"]})
    assert [x["text"].tolist() for x in answers] == [[b"vier zwei"], [b"", b"eins"]]


def test_clients_of_ids_that_agree_on_a_width_get_the_answers_they_would_alone(exported, tokenizer):
    rows = [[*ids, tokenizer.end_id] for ids in tokenizer.encode(["one", "five two three"])]
    padded = [{"source": [row + [7] * (64 - len(row))], "length": [len(row)]} for row in rows]
    for answer, row in zip(batched(exported, "tokens", *padded), rows, strict=True):
        assert answer["status"] == kt.Status.OK
        alone = exported("tokens", source=[row], length=[len(row)])
        np.testing.assert_array_equal(answer["tokens"], alone["tokens"])


def test_a_killed_export_leaves_nothing_that_the_server_would_load(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", KILLED_EXPORT, tmp_path], env=support.environment()
    )
    assert done.returncode == -signal.SIGKILL
    (left,) = tmp_path.iterdir()
    assert (left / "saved_model.pb").exists() and left.name.startswith(".partial-")
    with pytest.raises(kt.InputError, match="no export"):
        kt.ExportedModel(tmp_path)


def test_eight_threads_get_the_serial_answers(version, tmp_path):
    (tmp_path / "en").write_text("\n".join(source for source, _ in support.number_pairs(4)))
    soak = support.ROOT / "benchmarks" / "soak.py"
    printed = support.python(soak, version, tmp_path / "en", "--minutes", 0.05).stdout
    assert "0 failed" in printed and " 0 differed" in printed
