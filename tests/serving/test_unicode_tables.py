"""Case folding and compatibility forms without ICU's data. tensorflow-text's ops are the oracle."""

import random
from types import SimpleNamespace

import keras
import pytest

pytestmark = pytest.mark.tensorflow

tf = pytest.importorskip("tensorflow")
text = pytest.importorskip("tensorflow_text")

# Marks that reorder and compose, Hangul, ligatures, ignorables, a NUL and noncharacters.
HARD = "aAeEİıẞßΣςᾈǅﬃ½㍿Ａｶﾞ각"
HARD += "\u1100\u1161\u11a8ㅏ\u0301\u0323\u0307\u0345\u0344\u00ad\u200d\0 \uffff\ufdd0"


def test_a_saved_graph_gives_the_ops_own_text_without_them(tmp_path):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    from keras_transformer.serving.graph.saving import save_graph

    def forms(texts):
        inner = tf.function(text.case_fold_utf8)
        found = {form: text.normalize_utf8(texts, form) for form in ("NFD", "nfkd")}
        return {**found, "default": text.normalize_utf8(texts), "folded": inner(texts)}

    inputs = {"forms": {"texts": ((None, 2), "string")}}
    servable = SimpleNamespace(inputs=inputs, modules=[], answer=lambda _, x: forms(x["texts"]))
    servable.model, servable.longest_unpadded = keras.Sequential(), None
    servable.takes_one_thread = lambda int8: False
    save_graph(tmp_path, servable, [])
    graph = SavedModel.FromString((tmp_path / "saved_model.pb").read_bytes()).meta_graphs[0]
    nodes = [node for function in graph.graph_def.library.function for node in function.node_def]
    left = {x.attr["normalization_form"].s for x in nodes if x.op.endswith("UTF8")}
    assert left == {b"NFC", b"NFD"}

    rng = random.Random(0)
    every = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x30000), *range(0xE0000, 0xE1000)]))
    texts = [every, "", *("".join(rng.choices(HARD, k=rng.randint(0, 6))) for _ in range(4000))]
    loaded = tf.saved_model.load(str(tmp_path)).signatures["forms"]
    for batch in (tf.reshape(texts, [-1, 2]), tf.zeros([0, 2], tf.string)):
        found = loaded(texts=batch)
        for form, expected in forms(batch).items():
            assert bool(tf.reduce_all(found[form] == expected)), form
