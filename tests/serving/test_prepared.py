"""Weights that are prepared at loading, and the executor. The plain model is the oracle."""

import collections
import gc
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers

import keras_transformer as kt
from keras_transformer.backend.packed import weights_read_once
from keras_transformer.decoding.engine import Job
from keras_transformer.serving.runtime.saved_graph import callees, named_functions, read_saved_model
from tests import support
from tests.support import VOCAB, assert_close

pytestmark = pytest.mark.tensorflow

tf = pytest.importorskip("tensorflow")

TEXTS = ["one two", "five four three two one", "four"]


@pytest.fixture(autouse=True)
def small_kernels_are_halved(monkeypatch):
    monkeypatch.setattr("keras_transformer.serving.graph.prepared.products._WORTH_HALVING", 64)


def as_exported(model, function, longest=512, one_thread=False):
    """A function that uses the model, as an export would trace it."""
    from keras_transformer.serving.graph.prepared.model import PreparedModel

    def call(inputs):
        specs = tf.nest.map_structure(lambda x: tf.TensorSpec([None] * x.ndim, x.dtype), inputs)
        own = PreparedModel(model, longest, one_thread)
        with own.in_use():
            traced = tf.function(function, autograph=False).get_concrete_function(specs)
        for resource in own.used:
            resource._initialize()
        call.ops = collections.Counter(op.type for op in traced.graph.get_operations())
        return traced(inputs)

    return call


def prepared(model, function=None, **options):
    """The same for the model or a part of it. Any id 0 counts as padding."""

    def run(inputs):
        ids = inputs["source"] if isinstance(inputs, dict) else inputs
        with weights_read_once(model)(tf.math.count_nonzero(ids == 0, dtype=tf.int32)):
            return (function or model)(inputs)

    return as_exported(model, run, **options)


def encoder(heads=4, bias=None, width=24, **options):
    ids = keras.Input((None,), dtype="int32")
    x = kt.PositionalEmbedding(VOCAB, width)(ids)
    x = kt.EncoderBlock(heads, 32, **options)(x, attention_bias=bias and bias(heads)(x))
    return support.perturbed(keras.Model(ids, layers.LayerNormalization()(x)))


# With a masked id in the middle, one at the start, and a row that is all padding.
IDS = np.array([[4, 5, 0, 6, 7, 8], [0, 9, 4, 0, 0, 0], [0] * 6, [5, 0, 0, 0, 0, 0]], "int32")
KEPT = np.arange(6) < np.array([6, 3, 1, 1])[:, None]


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "gelu"},
        {"norm_first": True, "bias": kt.AlibiBias, "value_dim": 5, "attention_scale": 0.7},
        {"norm_first": True, "normalization": "rms", "use_bias": False, "activation": "swiglu"},
        {"heads": 3, "norm_first": True},
    ],
    ids=str,
)
def test_an_encoder_runs_on_real_tokens_alone(options):
    model = encoder(**options)
    call = prepared(model)
    found, own = call(IDS).numpy(), model(IDS).numpy()
    assert_close(found[KEPT], own[KEPT])
    assert_close(found[1, 3:], found[1, [2, 2, 2]])
    assert call.ops["Softmax"] == (1 if "heads" in options else 2)  # Halves of the heads.
    assert "call" not in vars(model.layers[-2])


@pytest.mark.parametrize(
    "options",
    [
        {"rotary_base": 100, "num_key_value_heads": 2, "qk_norm": True, "norm_first": True},
        {"sliding_window": 2, "use_gate": True, "norm_first": True},
    ],
    ids=str,
)
def test_an_unusual_encoder_keeps_its_own_call(options):
    model = encoder(**options)
    assert_close(prepared(model)(IDS), model(IDS))


def test_a_token_that_the_model_masks_is_no_padding(tmp_path):
    words = layers.TextVectorization(vocabulary=list(support.NUMBERS))
    ids = keras.Input((None,), dtype="int32")
    hidden = kt.PositionalEmbedding(words.vocabulary_size(), 8)(ids)
    model = support.perturbed(keras.Model(ids, kt.EncoderBlock(2, 16)(hidden, mask=ids > 1)))
    texts = ["one two zebra okapi", "three"]
    found = kt.ExportedModel(kt.export(model, tmp_path, tokenizer=words))(text=texts)["outputs"]
    for text, row in zip(texts, found, strict=True):
        assert_close(row[: len(text.split())], model(words([text]))[0])


def test_a_decoder_reads_source_tokens_that_its_encoder_masks():
    source, target = (keras.Input((None,), dtype="int32", name=x) for x in ("source", "target"))
    embed = kt.PositionalEmbedding(VOCAB, 8)
    memory = kt.EncoderBlock(2, 16)(embed(source), mask=(source > 0) & (source < 9))
    hidden = kt.DecoderBlock(2, 16)(embed(target), memory, memory_mask=source > 0)
    plain = keras.Model({"source": source, "target": target}, layers.Dense(VOCAB)(hidden))
    model = kt.Seq2Seq.from_model(support.perturbed(plain), start_id=2, end_id=3)
    engine = model.translator.engine
    ids = tf.constant([[4, 5, 9, 10], [6, 9, 0, 0], [7, 8, 0, 0], [5, 0, 0, 0]])
    job = Job({"source": ids}, {"labels": tf.fill([4, 2], 5)})
    assert engine.trims_sources
    assert_close(as_exported(model, engine.log_probs)(job), engine.log_probs(job))


def test_padding_that_has_an_effect_is_computed():
    model = encoder(norm_first=True)
    assert_close(prepared(model, longest=None)(IDS), model(IDS))


def test_a_long_sequence_is_attended_in_blocks():
    model, ids = encoder(bias=kt.RelativePositionBias), support.padded_ids([520, 300])
    call = prepared(model, longest=600)
    assert_close(call(ids).numpy()[ids > 0], model(ids).numpy()[ids > 0])
    assert call.ops["StatelessIf"]


def test_a_wide_block_shares_the_stored_kernels(monkeypatch):
    from keras_transformer.serving.graph.prepared import blocks

    monkeypatch.setattr(blocks, "_WIDEST_TO_COPY", 8)
    model = encoder(norm_first=True)
    assert_close(prepared(model)(IDS).numpy()[KEPT], model(IDS).numpy()[KEPT])
    made = tf.function(blocks.PreparedBlock(model.layers[-2], True).make).get_concrete_function()
    ops = [op for op in made.graph.get_operations() if op.type not in ("Const", "Placeholder")]
    assert {op.type for op in ops} <= {"ReadVariableOp", "Identity", "NoOp", "Split"}
    assert all(tf.get_static_value(op.inputs[0]) == 0 for op in ops if op.type == "Split")


def test_a_block_in_int8_is_prepared_too():
    from keras_transformer.serving.files import INT8_OP
    from keras_transformer.serving.weights import stored_weights

    model = encoder(width=32, activation="gelu")
    own, call = model(IDS).numpy(), prepared(model, one_thread=True)
    with stored_weights(model, int8=True):
        assert_close(call(IDS).numpy()[KEPT], own[KEPT], 0.15)
    assert call.ops[INT8_OP] == 4  # Queries, keys and values share one.


def test_a_part_of_a_block_may_be_used_by_itself():
    model = encoder(norm_first=True)
    embed, block = model.layers[1:3]

    def parts(ids):
        x = embed(ids)
        return block.feed_forward(x) + block.feed_forward_residual.enter(x)

    assert_close(prepared(model, parts)(IDS), parts(IDS))


def test_a_subclass_is_left_alone():
    class Doubling(kt.EncoderBlock):
        def call(self, inputs, mask=None):
            return 2 * self.feed_forward(super().call(inputs, mask=mask))

    embed, block = kt.PositionalEmbedding(VOCAB, 8), Doubling(2, 16, norm_first=True)
    model = support.perturbed(keras.Sequential([keras.Input((None,), dtype="int32"), embed, block]))
    assert_close(prepared(model)(IDS), model(IDS))


@pytest.mark.parametrize(
    ("one_thread", "options"),
    [(True, {"norm_first": True}), (False, {"norm_first": True, "use_gate": True}), (False, {})],
    ids=str,
)
def test_a_step_gives_the_logits_of_the_whole_model(one_thread, options):
    model, source = support.perturbed(support.small_model(**options)), support.padded_ids([5, 2])
    labels = support.padded_ids([3, 3], seed=1)
    batch, replay = support.teacher_forcing(source, labels), model.replay

    def steps(inputs):
        step = replay.step({"source": inputs["source"]}, kt.Decoding(2, 1, 3))
        cache, found = step.empty_cache, []
        for index in range(3):
            logits, cache = step(inputs["target"][:, index], tf.constant(index), cache)
            found.append(logits)
        return tf.stack(found, 1), model(inputs)

    for found in prepared(model, steps, one_thread=one_thread)(batch):
        assert_close(found, model(batch))


def test_no_request_reads_or_transposes_a_kernel():
    model = support.small_model(norm_first=True)
    call = prepared(model, lambda x: model.layers[2](model.layers[2](x), reverse=True))
    call(IDS)
    assert call.ops["ReadVariableOp"] == call.ops["OptionalGetValue"] == 2
    assert not call.ops["Transpose"]


# An export in Python, where objects come and go.

ROWS = np.random.default_rng(0).normal(size=(2, 3, 8)).astype("float32")


@pytest.fixture(scope="module")
def of_a_block(tmp_path_factory):
    """An export, and its model's answer to `ROWS`."""
    rows = keras.Input((3, 8), name="rows")
    model = support.perturbed(keras.Model(rows, kt.EncoderBlock(2, 16, norm_first=True)(rows)))
    return str(kt.export(model, tmp_path_factory.mktemp("block"))), model(ROWS)


def test_prepared_weights_last_as_long_as_any_signature(of_a_block):
    path, expected = of_a_block
    signature = tf.saved_model.load(path).signatures["serving_default"]
    gc.collect()
    assert_close(signature(rows=ROWS)["outputs"], expected)
    (handle,) = signature.captured_inputs
    assert tf.raw_ops.VarIsInitializedOp(resource=handle)
    del signature
    gc.collect()
    assert not tf.raw_ops.VarIsInitializedOp(resource=handle)


def test_a_loaded_export_can_be_saved_again_and_still_be_used(of_a_block, tmp_path):
    (path, expected), root = of_a_block, tf.Module()
    root.inner = tf.saved_model.load(path)
    tf.saved_model.save(root, str(tmp_path), root.inner.signatures["serving_default"])
    gc.collect()
    for each in (root.inner, tf.saved_model.load(str(tmp_path))):
        assert_close(each.signatures["serving_default"](rows=ROWS)["outputs"], expected)


@pytest.mark.parametrize("exporter", ["keras", "ours"])
def test_an_export_can_be_a_layer_of_a_model_that_is_exported(of_a_block, exporter, tmp_path):
    (path, expected), rows = of_a_block, keras.Input((3, 8), name="rows")
    model = keras.Model(rows, -layers.TFSMLayer(path, "serving_default")(rows)["outputs"])
    if exporter == "keras":
        model.export(tmp_path, verbose=False)
        found = tf.saved_model.load(str(tmp_path)).serve(ROWS)
    else:
        found = kt.ExportedModel(kt.export(model, tmp_path))(rows=ROWS)["outputs"]
    gc.collect()
    assert_close(found, -expected)
    assert_close(model(ROWS), -expected)


# The executor.


def on_one_thread(folder):
    """The calls and loops that have that executor, and each function by its name."""
    library = read_saved_model(folder).meta_graphs[0].graph_def.library.function
    nodes = [node for function in library for node in function.node_def]
    marked = [x for x in nodes if "_executor" in x.attr]
    marked += [x for x in nodes if "body" in x.attr and "_executor" in x.attr["body"].func.attr]
    return marked, {function.signature.name: function for function in library}


def test_nothing_on_that_executor_waits_for_another_thread(version):
    marked, functions = on_one_thread(version)
    assert {"piece", "stage"} <= {node.op.split("_")[-2] for node in marked if node.op in functions}
    for name in callees(marked):
        for node in getattr(functions.get(name), "node_def", ()):
            is_plain = node.op not in functions and not named_functions(node)
            assert is_plain or (node.op.endswith("While") and node in marked)


_ONE_POOL_THREAD = """
import faulthandler, sys, tensorflow as tf, tensorflow_text, keras_transformer as kt
from concurrent.futures import ThreadPoolExecutor
faulthandler.dump_traceback_later(300, exit=True)  # A deadlock must fail, and not hang.
exported, texts = kt.ExportedModel(sys.argv[1], ["serving_default", "score"]), sys.argv[2:]
first, second = (tf.saved_model.load(sys.argv[1]) for _ in range(2))
del first  # Each has prepared weights of its own.

def in_python(_):
    found = second.signatures["serving_default"](text=tf.constant(texts))["text"]
    return b"|".join(found.numpy()).decode()

with ThreadPoolExecutor(4) as pool:
    answers = [*pool.map(lambda _: "|".join(exported.translate(texts)), range(8))]
    print(*{*answers, *pool.map(in_python, range(8))})
    list(pool.map(lambda _: exported("score", text=texts, target=texts), range(8)))
"""


@pytest.mark.slow
def test_requests_at_once_need_only_one_thread_in_a_session_or_in_python(version, translator):
    done = support.python("-c", _ONE_POOL_THREAD, version, *TEXTS, TF_NUM_INTEROP_THREADS="1")
    assert done.stdout.strip() == "|".join(translator.translate(TEXTS))


@pytest.mark.parametrize("branches", [False, True])
def test_tensorflow_still_heeds_the_attribute(branches, tmp_path):
    """It is private. A call must look for an absent executor; beside a branch, its loop must."""
    from keras_transformer.backend.tf.loops import PIECE, traced_as
    from keras_transformer.serving.graph import one_thread

    count = tf.Variable(0.0)

    @tf.function(autograph=False)
    def added(x):
        count.assign_add(1)  # Nothing reads it, and it must happen all the same.
        return x + 2

    def looping(x):
        x = tf.cond(count < 0, lambda: x - 1, lambda: x) if branches else x
        return tf.while_loop(lambda x: x < 5, lambda x: [added(x)], [x])[0]

    piece, root = traced_as(PIECE, looping, tf.TensorSpec([])), tf.Module()
    root.count = count
    outer = tf.function(lambda: {"sum": piece(tf.zeros([])), "count": count + 0}, autograph=False)
    tf.saved_model.save(root, str(tmp_path), outer.get_concrete_function())
    original = (tmp_path / "saved_model.pb").read_bytes()

    def run(executor):
        saved = type(read_saved_model(tmp_path)).FromString(original)
        with mock.patch.object(one_thread, "_EXECUTOR", executor):
            one_thread.run_on_one_thread(saved.meta_graphs[0], with_pieces=True)
        (tmp_path / "saved_model.pb").write_bytes(saved.SerializeToString())
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            graph = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path))
            outputs = graph.signature_def["serving_default"].outputs
            return session.run({name: x.name for name, x in outputs.items()})

    assert run(one_thread._EXECUTOR) == {"sum": 6, "count": 3}
    with pytest.raises(tf.errors.OpError, match="ABSENT"):
        run(b"ABSENT")
