import keras
import numpy as np
import pytest

import keras_transformer as kt
from keras_transformer.cli.main import main
from tests import support
from tests.support import assert_close, numpy, padded_ids, teacher_forcing

pytestmark = pytest.mark.filterwarnings("error::keras_transformer.DecodingWarning")

TEXTS = ["one two", "five", "three four one"]


@pytest.fixture(scope="module")
def members(translator):
    config = support.small_config(decoder_layers=2, positions="rotary")
    return [translator, support.perturbed(kt.build_transformer(config, translator.tokenizer))]


@pytest.fixture(scope="module")
def ensemble(members):
    return kt.Ensemble([members[0], members[1], members[0]])


def mean_log_probs(models, inputs):
    outputs = [numpy(model(inputs)) for model in models]
    each = [
        x if m.replay.gives_probabilities else np.exp(x)
        for m, x in zip(models, outputs, strict=True)
    ]
    return np.log(np.mean([x / x.sum(-1, keepdims=True) for x in each], axis=0))


def test_cached_search_scores_by_the_mean_of_the_probabilities(ensemble, members):
    source = members[0].tokenizer(TEXTS)
    found = ensemble.generate(source, length_penalty=0, max_length=6)
    labels = found.tokens[:, 0]
    log_probs = mean_log_probs([*members, members[0]], teacher_forcing(source, labels))
    picked = np.take_along_axis(log_probs, labels[:, :, None], axis=2)[:, :, 0]
    assert_close(found.scores[:, 0], (picked * (labels != 0)).sum(1), 1e-3)
    assert ensemble.replay.verdict == (True, True)


def test_a_member_may_give_probabilities():
    first, second = (support.perturbed(support.small_model()) for _ in range(2))
    second = kt.Seq2Seq(second.input, keras.layers.Softmax()(second.replay.outline.logits * 2))
    inputs = teacher_forcing(padded_ids([3, 5]), padded_ids([4, 4], seed=1))
    assert_close(kt.Ensemble([first, second])(inputs), mean_log_probs([first, second], inputs))


def test_it_is_saved_whole(ensemble, tmp_path):
    ensemble.save(tmp_path / "both.keras")
    loaded, ids = kt.load_model(tmp_path / "both.keras"), ensemble.tokenizer(TEXTS)
    assert loaded.tokenizer.proto == ensemble.tokenizer.proto
    assert_close(loaded(teacher_forcing(ids, ids)), ensemble(teacher_forcing(ids, ids)))


def test_models_that_do_not_fit_together_are_refused(translator):
    other = kt.build_transformer(support.small_config(), kt.Tokenizer.train(["a b"], 300))
    with pytest.raises(kt.InputError, match="Models 1 and 2 .* target vocabulary"):
        kt.Ensemble([translator, other])
    for given in ([], translator, ["model.keras"]):
        with pytest.raises(kt.InputError, match="a list of 1 to 32"):
            kt.Ensemble(given)


@pytest.mark.slow
@pytest.mark.tensorflow
def test_the_commands_take_several_models(members, tmp_path, capsys):
    files = [str(tmp_path / f"{at}.keras") for at in range(2)]
    for member, file in zip(members, files, strict=True):
        member.save(file)
    (tmp_path / "in.txt").write_text("\n".join(TEXTS))
    expected = kt.Ensemble(members).translate_n_best(TEXTS)
    main(["translate", *files, "--input", str(tmp_path / "in.txt")])
    assert capsys.readouterr().out.splitlines() == [best.text for (best,) in expected]
    main(["export", *files, "--out", str(tmp_path / "e"), "--signatures", "serving_default"])
    scores = kt.ExportedModel(tmp_path / "e")(text=TEXTS)["score"]
    assert_close(scores, np.array([best.score for (best,) in expected]), 1e-3)
