import keras
import pytest

import keras_transformer as kt
from keras_transformer.fitting.cluster import make_strategy
from keras_transformer.training.progress import Budget, Progress, logged_as_over
from tests import support

EXAMPLES = support.ROOT / "examples"


def read(tmp_path, text, **arguments):
    (tmp_path / "c.toml").write_bytes(text.encode())
    return kt.read_config(tmp_path / "c.toml", **arguments)


def test_a_config_file_changes_its_preset(tmp_path):
    text = '\ufeffpreset = "base"\r\n[model]\r\ndropout = 0\r\n[recipe]\r\nminutes = 5\r\n'
    config, recipe = read(tmp_path, text)
    assert (config.d_model, config.dropout, recipe.warmup_steps) == (512, 0, 4000)
    assert recipe.budget == ("minutes", 5)
    assert read(tmp_path, text, preset="tiny")[0].d_model == 128
    assert read(tmp_path, "", default="fine-tune")[1] == kt.Recipe.preset("fine-tune")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[recipe]\nlearning_rte = 1", "Unknown key `learning_rte`.*Did you mean `learning_rate`"),
        ("dropout = 0.1", r"`dropout`.*belongs under \[model\]"),
        ("[training]\nsteps = 1", "Unknown key `training`"),
        ('[model]\nd_model = "big"', "`d_model`.*must be int, not 'big'"),
        ("[recipe]\nsteps = true", "`steps`.*must be int, not True"),
        ("[recipe]\nsteps = 5\nepochs = 1", "only one of epochs and steps"),
        ('{"recipe": {"seed": null}}', "`seed`.*must be int, not None"),
        ("[recipe]\nweight_decay = -1", "`weight_decay` must be 0 or more"),
        ("[recipe]\nweight_decay = nan", "`weight_decay` must be 0 or more"),
        ("model = 3", "must be a table"),
        ("steps: 5", "not valid TOML.*line 1"),
        pytest.param('{"a":' * 50_000, "nested too deeply", id="deep JSON"),
        pytest.param("a = " + "[" * 50_000, "nested too deeply", id="deep TOML"),
        pytest.param(
            "[recipe.seed" + ".a" * 1500 + "]",
            "`seed`.*must be int|nested too deeply",
            id="deep table",
        ),
    ],
)
def test_mistakes_in_a_config_file_are_named(tmp_path, text, words):
    with pytest.raises(kt.InputError, match=words):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("budget", "halfway"),
    [
        ({"steps": 80}, Progress(step=40)),
        ({"epochs": 4, "accumulation": 2}, Progress(step=100)),
        ({"minutes": 2}, Progress(step=7, seconds=60)),
    ],
)
def test_each_kind_of_budget_is_spent_in_its_own_unit(budget, halfway):
    assert Budget(kt.Recipe(**budget), batches_per_epoch=100).spent(halfway) == 0.5


@pytest.mark.parametrize("steps", [50, 10_000])
def test_annealing_reaches_the_peak_and_ends_at_zero_whatever_the_budget(steps):
    recipe = kt.Recipe(steps=steps)
    rates = [Budget(recipe, 1).rate(Progress(step)) for step in range(steps + 1)]
    peak = rates.index(max(rates))
    assert rates[peak] == pytest.approx(recipe.learning_rate) and rates[-1] == pytest.approx(0)
    assert rates[:peak] == sorted(rates[:peak]) and rates[peak:] == sorted(rates[peak:])[::-1]


def test_the_other_schedule_is_the_papers():
    budget = Budget(kt.Recipe.preset("base", learning_rate=(512 * 4000) ** -0.5), 1)
    for step in (1, 4000, 90_000):
        expected = 512**-0.5 * min(step**-0.5, step * 4000**-1.5)
        assert budget.rate(Progress(step - 1)) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(("unit", "spent"), [("steps", 11), ("epochs", 3), ("minutes", 2)])
def test_a_log_shows_whether_the_budget_is_spent(unit, spent):
    rows = [{"step": 11, "epoch": 3.14285714, "minutes": 2.01}]  # Of seven batches an epoch.
    assert logged_as_over(rows, kt.Recipe(accumulation=2, **{unit: spent}), "bleu")
    assert not logged_as_over(rows, kt.Recipe(accumulation=2, **{unit: spent + 1}), "bleu")


@pytest.mark.parametrize(("decay", "kept"), [(0.2, 0.9), (0, 1.0)])
def test_tinys_weight_decay_shrinks_only_the_matrices(decay, kept):
    recipe = kt.Recipe.preset("tiny", learning_rate=0.5, warmup_steps=1, weight_decay=decay)
    shapes = {"kernel": (2, 3), "bias": (3,), "embeddings": (2, 3), "table": (2, 3)}
    weights = [keras.Variable(keras.ops.ones(shape), name=name) for name, shape in shapes.items()]
    recipe.optimizer().apply([keras.ops.zeros(shape) for shape in shapes.values()], weights)
    assert [weight.numpy().mean() for weight in weights] == pytest.approx([kept, 1, 1, 1])


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("", "needs the cluster in the TF_CONFIG"),
        ("{oops", "TF_CONFIG must be JSON"),
        (
            '{"cluster": {"worker": ["127.0.0.1:1"]}, "task": {"type": "worker", "index": 3}}',
            "in the cluster",
        ),
        ('{"cluster": {"ps": ["127.0.0.1:1"]}}', "ParameterServerStrategy"),
    ],
)
def test_a_bad_cluster_is_refused(monkeypatch, config, words):
    monkeypatch.setenv("TF_CONFIG", config)
    with pytest.raises(kt.InputError, match=words):
        make_strategy("multi-worker")


def test_the_papers_recipe_is_a_valid_config_file():
    config, recipe = kt.read_config(EXAMPLES / "wmt14_base.toml")
    assert config == kt.TransformerConfig.preset("base")
    assert recipe.batch_tokens * recipe.accumulation == 25_000
    assert recipe.learning_rate == pytest.approx((512 * recipe.warmup_steps) ** -0.5, 0.01)


def test_the_full_multi30k_recipe_keeps_tinys_size():
    config, recipe = kt.read_config(EXAMPLES / "multi30k_full.toml")
    assert config == kt.TransformerConfig.preset("tiny", dropout=config.dropout)
    assert recipe.vocab_size == kt.Recipe.preset("tiny").vocab_size
