"""The pictures that `AttentionMaps.plot` draws."""

import dataclasses
import itertools

import matplotlib
import numpy as np
import pytest

import keras_transformer as kt
from keras_transformer.inspection import heat_map


@pytest.fixture(scope="module")
def model():
    tokenizer = kt.Tokenizer.train(["a dog runs", "ein hund rennt"], 300, kind="char")
    sizes = {"d_model": 16, "num_heads": 2, "ff_dim": 16, "encoder_layers": 1, "decoder_layers": 2}
    return kt.build_transformer(kt.TransformerConfig(**sizes), tokenizer)


@pytest.fixture(scope="module")
def maps(model):
    return kt.attention_maps(model, "a dog", "ein")


def settings():
    return {name: matplotlib.rcParams[name] for name in matplotlib.rcParams if name != "backend"}


def texts(labels):
    return [label.get_text() for label in labels]


@pytest.mark.parametrize(
    ("kind", "rows", "columns"),
    [
        ("cross", "target", "source"),
        ("encoder", "source", "source"),
        ("decoder", "target", "decoder_input"),
    ],
)
def test_each_head_has_a_labelled_panel(maps, kind, rows, columns):
    panels = [axes for axes in maps.plot(kind=kind, layer=0).axes if axes.images]
    for axes, weights in zip(panels, getattr(maps, kind)[0], strict=True):
        np.testing.assert_array_equal(axes.images[0].get_array(), weights)
        assert texts(axes.get_yticklabels()) == getattr(maps, rows)
        assert texts(axes.get_xticklabels()) == getattr(maps, columns)


def test_the_mean_of_the_last_layers_heads(maps):
    figure = maps.plot(head="mean")
    np.testing.assert_allclose(figure.axes[0].images[0].get_array(), maps.cross[1].mean(axis=0))
    assert figure.get_suptitle() == "Cross-attention, layer 1"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_any_text_is_drawn_quietly_and_as_text(maps, suffix, tmp_path, caplog):
    source = [r"$\nonsense^$", "<b>&", "你好", "مرحبا", "🙂🦄", "\t\0", "\u210a"]
    before = settings()
    figure = dataclasses.replace(maps, source=source).plot(tmp_path / f"map.{suffix}", head=0)
    assert texts(figure.axes[0].get_xticklabels())[:2] == source[:2]
    assert [path.name for path in tmp_path.iterdir()] == [f"map.{suffix}"]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert settings() == before


def test_bytes_are_labelled_with_their_character(maps):
    source = ["<0x24>", "<0xC3>", "<0xA9>", "▁a", "<0xC3>", "b", "</s>"]
    labels = dataclasses.replace(maps, source=source).plot(head=0).axes[0].get_xticklabels()
    assert texts(labels) == ["$", "é 1/2", "é 2/2", *source[3:]]


def test_a_missing_glyph_comes_from_another_font_or_is_spelled_out():
    script_g = heat_map.legible("a\u210a")  # In matplotlib's own STIX, but not in DejaVu Sans.
    assert (script_g.text, len(script_g.families)) == ("a\u210a", 2)
    assert heat_map.legible("a\tb").text == "a[U+0009]b"
    assert heat_map.legible("\U00030000").text == "[U+30000]"  # Too rare for any usual font.


def test_labels_of_a_long_sentence_do_not_overlap():
    pieces = [f"▁word{at}" for at in range(150)]
    figure = heat_map.draw("", {"": np.zeros((5, 150))}, pieces[:5], pieces)
    figure.draw_without_rendering()
    for labels in (figure.axes[0].get_xticklabels(), figure.axes[0].get_yticklabels()):
        boxes = [label.get_window_extent() for label in labels]
        assert not any(one.overlaps(other) for one, other in itertools.pairwise(boxes))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "self"}, "`kind` must be one of"),
        ({"layer": 2}, "`layer` must be from 0 to 1"),
        ({"head": "max"}, '`head` must be from 0 to 1.*"mean"'),
        ({"path": "map.txt"}, "no picture format"),
    ],
)
def test_unusable_arguments_are_named(maps, arguments, message):
    with pytest.raises(kt.InputError, match=message):
        maps.plot(**arguments)
