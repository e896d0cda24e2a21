"""What every public layer promises."""

import inspect

import keras
import numpy as np
import pytest

import keras_transformer as kt
from tests.support import VOCAB, WIDTH, assert_close, numpy, padded_ids, perturbed


def options(*names):
    kinds = {
        "initializer": keras.initializers.HeNormal(),
        "regularizer": keras.regularizers.L2(0.1),
        "constraint": keras.constraints.MaxNorm(9),
    }
    configs = keras.saving.serialize_keras_object(kinds)
    return {f"{name}_{kind}": config for name in names for kind, config in configs.items()}


# Class: its arguments, all off their defaults, and what it takes.
CASES = {
    kt.TokenEmbedding: ({"vocab_size": VOCAB, "d_model": WIDTH, "scale": False}, "ids"),
    kt.PositionalEmbedding: (
        {"vocab_size": VOCAB, "d_model": WIDTH, "dropout": 0.1, "positions": "learned"}
        | {"max_length": 12, "mask_first": False}
        | options("embeddings"),
        "ids",
    ),
    kt.PositionEncoding: ({"kind": "learned", "max_length": 12}, "one"),
    kt.RMSNormalization: ({"epsilon": 1e-3}, "one"),
    kt.Subsampling: ({"stride": 3, "filters": 5, "kernel_size": 4, "activation": "gelu"}, "one"),
    kt.LogitBias: ({}, "one"),
    kt.FeedForward: (
        {"ff_dim": 8, "activation": "swiglu", "dropout": 0.1, "use_bias": False}
        | options("kernel"),
        "one",
    ),
    kt.MultiHeadAttention: (
        {"num_heads": 4, "key_dim": 6, "value_dim": 5, "dropout": 0.1, "output_dim": 7}
        | {"num_key_value_heads": 2, "rotary_base": 50.0, "scale": 0.3, "use_bias": False}
        | {
            "sliding_window": 2,
            "attention_axes": (1,),
            "use_gate": True,
            "qk_norm": True,
            "seed": 1,
        },
        "two",
    ),
    kt.EncoderBlock: (
        {"num_heads": 2, "ff_dim": 8, "dropout": 0.2, "fused_attention": True, "remat": True}
        | options("kernel", "bias"),
        "one",
    ),
    kt.DecoderBlock: (
        {"num_heads": 2, "ff_dim": 8, "norm_first": True, "normalization": "rms", "key_dim": 4}
        | {"activation": "gelu", "attention_dropout": 0.1, "activation_dropout": 0.2}
        | {"attention_scale": 1.0, "norm_epsilon": 1e-3, "rotary_base": 50.0, "use_bias": False},
        "two",
    ),
    kt.AlibiBias: ({"num_heads": 2}, "bias"),
    kt.RelativePositionBias: (
        {"num_heads": 2, "num_buckets": 8, "max_distance": 9, "bidirectional": False},
        "bias",
    ),
}
IDS = padded_ids([5, 2, 3])

every_layer = pytest.mark.parametrize("kind", CASES, ids=lambda kind: kind.__name__)


def around(kind, **extra):
    """The layer, and a model that pools its output by its mask."""
    arguments, takes = CASES[kind]
    layer, dtype = kind(**arguments, **extra), extra.get("dtype")
    x = ids = keras.Input((None,), dtype="int32")
    if takes != "ids":
        x = keras.layers.Embedding(VOCAB, WIDTH, mask_zero=True, dtype=dtype)(ids)
    if takes == "bias":
        y = kt.EncoderBlock(2, 8, dtype=dtype)(x, attention_bias=layer(x))
    else:
        y = layer(x, x) if takes == "two" else layer(x)
    return layer, keras.Model(ids, keras.layers.GlobalAveragePooling1D()(y))


def test_every_public_layer_is_covered():
    public = {getattr(kt, name) for name in kt.__all__}
    layers = {x for x in public if inspect.isclass(x) and issubclass(x, keras.Layer)}
    layers.discard(kt.LogMel)  # It takes sound, and has tests of its own.
    layers.discard(kt.PositionBias)  # A base class, covered by its subclasses.
    assert {x for x in layers if not issubclass(x, keras.Model | kt.BaseTokenizer)} == set(CASES)


@every_layer
def test_config_holds_every_argument(kind):
    arguments, _ = CASES[kind]
    config = kind(**arguments).get_config()
    assert arguments.items() <= config.items()
    assert set(inspect.signature(kind.__init__).parameters) - {"self", "kwargs"} <= set(config)
    assert kind.from_config(config).get_config() == config


@every_layer
def test_extra_padding_leaves_a_pooled_output_unchanged(kind):
    model = perturbed(around(kind)[1])
    assert_close(model(np.pad(IDS, [(0, 0), (0, 4)])), model(IDS))
    assert_close(model(IDS[1:2, :2]), model(IDS)[1:2])


@every_layer
def test_saved_and_cloned_models_give_the_same_output(kind, tmp_path):
    model = perturbed(around(kind)[1])
    model.save(tmp_path / "m.keras")
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    for other in (keras.saving.load_model(tmp_path / "m.keras"), clone):
        assert_close(other(IDS), model(IDS), 1e-6)
        assert_close(sum(other.losses), sum(model.losses))
        assert [bool(w.constraint) for w in other.weights] == [
            bool(w.constraint) for w in model.weights
        ]


@every_layer
def test_a_layer_made_frozen_has_no_trainable_weight(kind):
    layer, model = around(kind, trainable=False)
    assert not {id(w) for w in layer.weights} & {id(w) for w in model.trainable_weights}
    layer.trainable = True
    assert len(layer.trainable_weights) == len(layer.weights)


@every_layer
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_half_precision_reaches_the_children_and_stays_close(kind, policy):
    full = perturbed(around(kind)[1])
    layer, half = around(kind, dtype=policy)
    half.set_weights(full.get_weights())
    assert {child.dtype_policy.name for child in layer._flatten_layers()} == {policy}
    assert {weight.dtype for weight in layer.weights} <= {"float32"}
    assert_close(half(IDS), full(IDS), 0.1)


@every_layer
def test_a_batch_without_rows_passes(kind):
    assert len(numpy(around(kind)[1](IDS[:0]))) == 0
