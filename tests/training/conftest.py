import shutil

import pytest

import keras_transformer as kt
from tests import support
from tests.training import runs


def one_attention_layer(config, tokenizer, source_tokenizer=None, dtype=None):
    source, target = support.id_inputs()

    def embedding(tokenizer):
        return kt.PositionalEmbedding(tokenizer.vocab_size, 16, config.dropout, dtype=dtype)

    embed = embedding(tokenizer)
    memory = (embedding(source_tokenizer) if source_tokenizer else embed)(source)
    attend = kt.MultiHeadAttention(2, use_bias=False, name="decoder_0", dtype=dtype)
    logits = embed(attend(embed(target), memory), reverse=True)
    tokenizers = {"tokenizer": tokenizer, "source_tokenizer": source_tokenizer}
    return kt.Seq2Seq({"source": source, "target": target}, logits, **tokenizers)


@pytest.fixture(scope="module")
def slim():
    """Tracing, saving and drawing are most of a short run's time, so runs get little of each."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("keras_transformer.training.run.build_transformer", one_attention_layer)
        patch.setattr("keras_transformer.training.reports._draw_curves", lambda _, to: to.touch())
        yield


@pytest.fixture(scope="module")
def finished(slim, tmp_path_factory):
    """A run that was left alone."""
    folder = tmp_path_factory.mktemp("finished")
    runs.train(folder)
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")
