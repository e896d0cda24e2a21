import warnings

import keras
import pytest

import keras_transformer as kt
from tests import support
from tests.fitting import classifiers

IDS = support.padded_ids([6, 2, 4, 1])


class Exact(kt.ExactFit, keras.Model):
    pass


def warnings_of_one_step(head, labels, loss=None, length=None, pad_id=0, **fit):
    ids = keras.Input((length,), dtype="int32")
    vectors = head(kt.TokenEmbedding(support.VOCAB, 4, pad_id=pad_id, name="words")(ids))
    model = Exact(ids, keras.layers.Dense(3)(vectors))
    model.compile("sgd", loss or keras.losses.SparseCategoricalCrossentropy(True))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        model.fit(IDS, labels, verbose=0, **fit)
    return [str(each.message) for each in seen if each.category is kt.DecodingWarning]


def dropping(vectors):
    return keras.ops.tanh(vectors)


def pooled(vectors):
    return keras.layers.GlobalAveragePooling1D()(vectors)


def test_a_tagger_that_loses_its_mask_is_told_once():
    (message,) = warnings_of_one_step(dropping, IDS % 3, batch_size=2)
    assert "layer 'words' is lost on the way to the loss" in message


@pytest.mark.parametrize("length", [None, 6])
def test_a_classifier_that_pools_its_padding_is_told(length):
    (message,) = warnings_of_one_step(lambda x: pooled(dropping(x)), IDS[:, 0] % 3, length=length)
    assert "the outputs depend on the padding" in message


def test_a_subclassed_classifier_that_pools_its_padding_is_told():
    class Averaging(classifiers.Subclassed):
        def call(self, ids):
            return self.head(keras.ops.mean(self.embed(ids), axis=1))

    model = Averaging()
    model.compile("sgd", "binary_crossentropy")
    with pytest.warns(kt.DecodingWarning, match="the outputs depend on the padding"):
        classifiers.fitted(model)


@pytest.mark.parametrize(
    ("head", "labels", "settings"),
    [
        (lambda x: kt.MultiHeadAttention(2)(x, x), IDS % 3, {}),
        (pooled, IDS[:, 0] % 3, {}),
        (dropping, IDS % 3, {"pad_id": None}),
        (dropping, IDS % 3, {"loss": kt.SequenceLoss()}),
        (dropping, IDS % 3, {"loss": keras.losses.SparseCategoricalCrossentropy(True, 0)}),
        (dropping, IDS % 3, {"sample_weight": 1.0 * (IDS != 0)}),
    ],
    ids=["tagger", "classifier", "no padding", "our loss", "ignore_class", "weights"],
)
def test_a_model_that_leaves_its_padding_out_is_told_nothing(head, labels, settings):
    assert warnings_of_one_step(head, labels, **settings) == []
