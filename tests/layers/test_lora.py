import keras
import numpy as np
import pytest

import keras_transformer as kt
from keras_transformer.layers.lora import merged_lora
from tests import reference, support
from tests.support import (
    assert_close,
    assert_same_weights,
    floats,
    numpy,
    padded_ids,
    perturbed,
    teacher_forcing,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = floats(4, 3, 8), floats(4, 3, 2, seed=1)
SOURCE, LABELS = padded_ids([5, 3]), padded_ids([4, 2], seed=1)
INPUTS = teacher_forcing(SOURCE, LABELS)


@keras.saving.register_keras_serializable("tests")
class Tagger(kt.LoRA, keras.Model):
    """Subclassed, so no config holds its layers."""

    def __init__(self, depth=1, key_dim=None, classes=2, **kwargs):
        super().__init__(**kwargs)
        self.blocks = [kt.EncoderBlock(2, 8, 0.0, key_dim=key_dim) for _ in range(depth)]
        self.norm, self.head = keras.layers.BatchNormalization(), keras.layers.Dense(classes)

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def tagger(**options):
    keras.utils.set_random_seed(0)
    model = Tagger(**options)
    model(X)
    return model


def adapted(model, *args, **kwargs):
    """With an adapter that matters."""
    model.enable_lora(*args, **kwargs)
    for seed, weight in enumerate(model.trainable_weights):
        weight.assign(floats(*weight.shape, seed=seed) * 0.3)
    return model


def trainable(model):
    return [weight.trainable for weight in model.weights]


def base_weights(model):
    return [numpy(weight).copy() for weight in model.weights if "lora" not in weight.name]


def with_kernels_merged_by_hand(model, plain, scale):
    values = []
    for weight in model.weights:
        if weight.name == "lora_kernel_a":
            a = numpy(weight)
        elif weight.name == "lora_kernel_b":
            values[-2] = values[-2] + scale * a @ numpy(weight)  # Before it, the kernel and bias.
        else:
            values.append(numpy(weight))
    plain.set_weights(values)
    return plain


def test_the_output_is_that_of_the_formula():
    model = tagger()
    before = model(X)
    model.enable_lora(2, alpha=6, targets=["key", "output", "inner"])
    assert_close(model(X), before, 1e-6)
    shapes = [tuple(weight.shape) for weight in model.trainable_weights]
    assert shapes == [(8, 2), (2, 8)] * 4
    adapted(model, **model.lora_settings)
    assert_close(model(X), with_kernels_merged_by_hand(model, tagger(), 3)(X))
    assert np.abs(numpy(model(X)) - numpy(before)).max() > 0.1


def test_a_trained_model_goes_on_with_only_its_adapter_also_after_loading(tmp_path):
    model = tagger()
    model.compile(keras.optimizers.Adam(0.05), "mse", run_eagerly=True)
    model.train_on_batch(X, Y)
    frozen = base_weights(model)
    model.enable_lora(2)
    losses = [model.train_on_batch(X, Y) for _ in range(3)]
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    for each in (model, loaded):
        each.train_on_batch(X, Y)
    assert losses[-1] < losses[0]
    assert_same_weights(base_weights(loaded), frozen)
    assert_same_weights(loaded.get_weights(), model.get_weights(), 1e-6)


def test_a_loss_that_keras_cannot_remake_asks_for_compile():
    def own(labels, outputs):
        return (labels - outputs) ** 2

    model = tagger()
    model.compile("sgd", own)
    model.enable_lora(2)
    with pytest.raises(ValueError, match="compile"):
        model.fit(X, Y)


@pytest.mark.parametrize("shards", [{}, {"max_shard_size": 1e-6}], ids=["whole", "in shards"])
def test_a_weights_file_turns_lora_on_and_keeps_what_was_thawed(shards, tmp_path):
    model, fresh = adapted(tagger(), 2), perturbed(tagger())
    model.head.trainable = True
    path = tmp_path / ("m.weights.json" if shards else "m.weights.h5")
    model.save_weights(path, **shards)
    fresh.load_weights(path)
    assert_same_weights(fresh.get_weights(), model.get_weights())
    assert (trainable(fresh), fresh.lora_rank) == (trainable(model), 2)


@pytest.fixture(scope="module")
def with_a_head(tmp_path_factory):
    """A head that is frozen again, running statistics, and a kernel that also has an adapter."""
    model, folder = adapted(tagger(), 2), tmp_path_factory.mktemp("head")
    for layer in (model.head, model.norm, model.blocks[0].self_attention.query_dense):
        layer.trainable = True
    model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    model.train_on_batch(X, Y)
    model.head.trainable = False
    model.save_lora_weights(folder / "a.npz")
    model.save_weights(folder / "m.weights.h5")
    return folder, model.get_weights()


@pytest.mark.parametrize("through", ["nothing", "a.npz", "m.weights.h5"])
def test_what_trained_with_the_adapter_is_in_its_file(with_a_head, through, tmp_path):
    (folder, weights), model = with_a_head, tagger()
    if through != "nothing":
        other = tagger()
        (other.load_lora_weights if through == "a.npz" else other.load_weights)(folder / through)
        other.save_lora_weights((folder := tmp_path) / "a.npz")
    model.load_lora_weights(folder / "a.npz")
    assert_same_weights(model.get_weights(), weights)


def test_a_seq2seq_also_keeps_a_layer_that_was_frozen_again(tmp_path):
    model, fresh = adapted(support.small_model(), 2), support.small_model()
    fresh.set_weights(base_weights(model))
    table = next(layer for layer in model.layers if layer.weights)
    table.trainable = True
    model.compile(keras.optimizers.SGD(0.5), run_eagerly=True)
    model.train_on_batch(INPUTS, LABELS)
    table.trainable = False
    model.save_lora_weights(tmp_path / "a.npz")
    fresh.load_lora_weights(tmp_path / "a.npz")
    assert_same_weights(fresh.get_weights(), model.get_weights())


def test_the_next_adapter_does_not_keep_the_head_of_the_last(with_a_head, adapter):
    model = tagger()
    model.load_lora_weights(with_a_head[0] / "a.npz")
    model.load_lora_weights(adapter[0])
    assert_close(model(X), adapter[1], 1e-6)


def test_a_head_that_does_not_fit_changes_nothing(with_a_head):
    model = tagger(classes=3)
    weights = model.get_weights()
    with pytest.raises(kt.InputError, match=r"holds \(8, 2\), where this model needs \(8, 3\)"):
        model.load_lora_weights(with_a_head[0] / "a.npz")
    assert_same_weights(model.get_weights(), weights)


def test_plain_weights_leave_an_adapter_that_can_learn(tmp_path):
    plain, model = tagger(), adapted(tagger(), 2)
    plain.save_weights(tmp_path / "m.weights.h5")
    model.load_weights(tmp_path / "m.weights.h5")
    assert_close(model(X), plain(X), 1e-6)
    assert [numpy(weight).any() for weight in model.trainable_weights] == [True, False] * 2


def test_a_plain_model_that_shares_the_layers_loads_merged(tmp_path):
    block = adapted(tagger(), 2, alpha=3).blocks[0]
    keras.Sequential([keras.Input((3, 8)), block]).save(tmp_path / "m.keras")
    assert_close(keras.saving.load_model(tmp_path / "m.keras")(X), block(X), 1e-5)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    model, path = adapted(tagger(), 2), tmp_path_factory.mktemp("lora") / "new" / "a.lora.h5"
    model.save_lora_weights(path)
    return path, numpy(model(X))


@pytest.mark.parametrize("already_on", [False, True])
def test_the_adapter_loads_alone(adapter, already_on):
    (path, outputs), model = adapter, tagger()
    if already_on:
        model.enable_lora(2)
    model.load_lora_weights(path)
    assert_close(model(X), outputs, 1e-6)
    assert len(model.trainable_weights) == 4
    assert path.stat().st_size < 2000


def test_an_adapter_on_other_weights_is_reported(adapter):
    with pytest.warns(UserWarning, match="trained on other weights"):
        perturbed(tagger()).load_lora_weights(adapter[0])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tagger(depth=2), "with 6 projections, but this one has 12"),
        (lambda: tagger(key_dim=3), r"\(2, 8\), where this model needs \(8, 2\) and \(2, 6\)"),
        (lambda: adapted(tagger(), 3), "already on, with rank 3 .* change to rank 2"),
    ],
)
def test_an_adapter_that_does_not_fit_changes_nothing(adapter, make, words):
    model = make()
    weights, flags = model.get_weights(), trainable(model)
    with pytest.raises(kt.InputError, match=words):
        model.load_lora_weights(adapter[0])
    assert_same_weights(model.get_weights(), weights)
    assert trainable(model) == flags


def test_other_files_are_refused(adapter, tmp_path):
    (tmp_path / "cut").write_bytes(adapter[0].read_bytes()[:-40])
    np.savez(tmp_path / "pickled.npz", about=np.array([{}]))
    np.savez_compressed(tmp_path / "large.npz", about=np.zeros(2**21, "uint8"))
    model, causes = tagger(), {"pickled.npz": "allow_pickle", "large.npz": "larger than any"}
    for name in ("cut", "absent", *causes):
        with pytest.raises(kt.InputError, match=f"Cannot read .*{name}.*{causes.get(name, '')}"):
            model.load_lora_weights(tmp_path / name)


def quantized():
    model = tagger()
    model.quantize("int8", filters="query")
    return model


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: tagger().enable_lora(0), "from 1 to 1024. Received: 0"),
        (lambda: tagger().enable_lora(10**9), "from 1 to 1024"),
        (lambda: tagger().enable_lora(2, alpha=float("nan")), "`alpha`"),
        (lambda: tagger().enable_lora(2, targets=["queries"]), "Received: 'queries'"),
        (lambda: tagger().enable_lora(2, targets="gate"), "nothing to adapt"),
        (lambda: Tagger().enable_lora(2), "needs a built model"),
        (lambda: tagger().save_lora_weights("unwritten"), "Call `enable_lora` first"),
        (lambda: quantized().enable_lora(2), "query' is quantized"),
        (lambda: adapted(tagger(), 2).quantize("int8"), "cannot be quantized"),
    ],
)
def test_errors_name_the_cause(mistake, words):
    with pytest.raises(kt.InputError, match=words):
        mistake()


def test_merging_shows_a_plain_model_and_leaves_the_real_one_alone(tmp_path):
    model = adapted(tagger(), 2)
    weights, flags, outputs = model.get_weights(), trainable(model), model(X)
    expected = with_kernels_merged_by_hand(model, tagger(), 1)
    with merged_lora(model):
        assert_same_weights(model.get_weights(), expected.get_weights(), 1e-6)
        assert len(model.variables) == len(expected.variables)
        assert_close(model(X), outputs, 1e-5)
        model.save(tmp_path / "m.keras")
    assert_same_weights(model.get_weights(), weights)
    assert (trainable(model), model.head.trainable) == (flags, False)
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert (loaded.lora_rank, trainable(loaded)) == (None, trainable(expected))
    assert_close(loaded(X), outputs, 1e-5)


@pytest.mark.tensorflow
def test_a_merged_graph_has_the_ops_of_a_plain_one():
    import tensorflow as tf

    def ops_of(model):
        traced = tf.function(lambda x: model(x), autograph=False).get_concrete_function(X)
        return [op.type for op in traced.graph.get_operations()]

    model = adapted(tagger(), 2)
    with merged_lora(model):
        assert ops_of(model) == ops_of(tagger()) != []
    assert ops_of(model).count("MatMul") == ops_of(tagger()).count("MatMul") + 2


def test_search_and_the_tuned_step_follow_the_adapter(tmp_path):
    model = perturbed(support.small_model())
    model.compile(keras.optimizers.SGD(0.5))
    before, frozen = model.generate(SOURCE, max_length=4), base_weights(model)
    adapted(model, 2, targets=["query", "value", "output", "inner"])
    start = model.get_weights()
    model.train_on_batch(INPUTS, LABELS)
    assert_same_weights(base_weights(model), frozen)
    moved = [not np.array_equal(*pair) for pair in zip(start, model.get_weights(), strict=True)]
    assert moved == trainable(model)

    found = model.generate(SOURCE, max_length=4)
    labels = found.tokens[:, 0]
    plain = with_kernels_merged_by_hand(model, support.small_model(), 1)
    losses = reference.cross_entropy(labels, numpy(plain(teacher_forcing(SOURCE, labels))))
    real = labels != 0
    assert_close(found.scores[:, 0], -(losses * real).sum(1) / ((5 + real.sum(1)) / 6) ** 0.6, 1e-3)
    assert np.abs(found.scores - before.scores).max() > 0.01

    model.save(tmp_path / "m.keras")
    loaded = kt.load_model(tmp_path / "m.keras")
    assert_same_weights(loaded.get_weights(), model.get_weights())
    assert trainable(loaded) == trainable(model)


@pytest.mark.slow
@pytest.mark.tensorflow
def test_an_export_holds_a_merged_model_that_can_train_again(tmp_path):
    model, plain = adapted(perturbed(support.small_model()), 2), support.small_model()
    weights = model.get_weights()
    loaded = kt.load_model(kt.export(model, tmp_path, signatures=[], max_length=4))
    expected = with_kernels_merged_by_hand(model, plain, 1).get_weights()
    assert_same_weights(loaded.get_weights(), expected, 1e-6)
    assert all(trainable(loaded))
    assert_same_weights(model.get_weights(), weights)
