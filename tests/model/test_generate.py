import functools
import itertools

import keras
import numpy as np
import pytest

import keras_transformer as kt
from tests import reference, support
from tests.decoding import graphs
from tests.support import END, START, VOCAB, assert_close, floats, numpy, padded_ids, perturbed

pytestmark = pytest.mark.filterwarnings("error::keras_transformer.DecodingWarning")

SOURCE = padded_ids([7, 2, 4])


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    return perturbed(support.small_model())


def log_probs(model, inputs, labels):
    return -reference.cross_entropy(labels, numpy(model(inputs))) * (labels != 0)


def test_a_wide_beam_equals_exhaustive_search(model):
    endings = itertools.product(range(1, VOCAB), repeat=2)
    outputs = np.array([tokens for tokens in endings if tokens[0] != END], "int32")
    inputs = support.teacher_forcing(SOURCE[:1].repeat(len(outputs), 0), outputs)
    scores = log_probs(model, inputs, outputs).sum(1) / (7 / 6) ** 0.6
    found = model.generate(SOURCE[:1], beam_size=VOCAB, n_best=5, max_length=2)
    best = np.argsort(-scores)[:5]
    np.testing.assert_array_equal(found.tokens[0], outputs[best])
    assert_close(found.scores[0], scores[best])
    np.testing.assert_array_equal(found.truncated[0], outputs[best, 1] != END)


def test_each_sentence_has_its_own_cap_and_its_own_result(model):
    options = {"banned_tokens": [END]}
    batched = model.generate(SOURCE, **options)
    assert (batched.tokens[:, 0] != 0).sum(1).tolist() == [24, 14, 18]
    assert batched.truncated.all()
    for row, ids in enumerate(SOURCE):
        alone = model.generate([ids[ids != 0].tolist()], **options)
        np.testing.assert_array_equal(
            alone.tokens[0], batched.tokens[row, :, : alone.tokens.shape[2]]
        )
        assert_close(alone.scores[0], batched.scores[row])


def test_fifty_lengths_cause_a_bounded_number_of_traces():
    traces = []

    class Counter(graphs.RunningSum):
        def call(self, inputs):
            traces.append(1)
            return inputs

    model = graphs.model_of(graphs.around(encode=lambda x: Counter()(x)))
    model.generate(SOURCE, max_length=3)
    traces.clear()
    for length in range(1, 51):
        model.generate(padded_ids([length]), max_length=1 + length % 5, length_penalty=length / 50)
    assert len(traces) <= {"tensorflow": 0, "jax": 3, "torch": 50}[keras.backend.backend()]


def test_other_numbers_cause_no_new_trace_and_are_obeyed(model, monkeypatch):
    def sample(**options):
        usual = {"temperature": 1.0, "top_p": 0.9, "repetition_penalty": 1.1, "min_length": 2}
        return model.generate(SOURCE, seed=1, max_length=6, **usual | options).tokens

    first = sample()
    monkeypatch.setattr("keras_transformer.backend.loops.compile_inference", None)
    for change in ({"temperature": 9}, {"top_p": 0.01}, {"repetition_penalty": 0.1}):
        assert (sample(**change) != first).any()
    assert END not in sample(min_length=6, max_length_ratio=3, max_source_length=9)


def test_new_weights_and_lora_reach_a_compiled_search():
    model = perturbed(support.small_model())
    before = model.generate(SOURCE, beam_size=1, max_length=4).scores
    decoder = next(layer for layer in model.layers if isinstance(layer, kt.DecoderBlock))
    decoder.cross_attention.value_dense.enable_lora(2)
    assert_close(model.generate(SOURCE, beam_size=1, max_length=4).scores, before)
    decoder.cross_attention.value_dense.lora_kernel_b.assign(floats(2, 16))
    found = model.generate(SOURCE, beam_size=1, max_length=4, length_penalty=0)
    labels = found.tokens[:, 0]
    expected = log_probs(model, support.teacher_forcing(SOURCE, labels), labels).sum(1)
    assert_close(found.scores[:, 0], expected)


def test_prefixes_open_their_own_rows(model):
    tokens = model.generate(SOURCE, prefix=[[9, 8, 7], [], [5]], max_length=6).tokens[:, 0]
    assert tokens[0, :3].tolist() == [9, 8, 7] and tokens[2, 0] == 5
    np.testing.assert_array_equal(tokens[1], model.generate(SOURCE, max_length=6).tokens[1, 0])


def test_rows_sample_independently_and_a_seed_repeats(model):
    def sample(seed):
        return model.generate(
            SOURCE[:1].repeat(30, 0), temperature=9.0, max_length=6, seed=seed
        ).tokens

    assert len(np.unique(sample(1), axis=0)) > 20
    np.testing.assert_array_equal(sample(1), sample(1))
    assert (sample(1) != sample(2)).any() and (sample(None) != sample(None)).any()


def test_score_gives_each_tokens_log_probability(model):
    source, labels = SOURCE.repeat(12, 0), padded_ids([3, 5, 1] * 12, seed=4)
    expected = log_probs(model, support.teacher_forcing(source, labels), labels)
    scores = model.score(source, labels)
    assert_close(scores.per_token, expected)
    assert_close(scores.per_sentence, expected.sum(1))


def test_no_rows_in_gives_no_rows_out(model):
    assert model.generate(SOURCE[:0], max_length=3).scores.shape == (0, 1)


@pytest.mark.parametrize("beam_size", [1, 3])
def test_a_decoder_only_graph_continues_prompts_of_unequal_lengths(beam_size):
    model, prompts = graphs.language_model(), [[5, 6, END, 8], [], [START, 9]]
    options = {"beam_size": beam_size, "max_length": 4, "length_penalty": 0}
    found = model.generate(prompts, **options)
    assert found.tokens.shape == (3, 1, 4)
    for row, prompt in enumerate([prompts[0], [], [9]]):
        labels = np.array([[*prompt, *found.tokens[row, 0]]], "int32")
        inputs = {"target": support.teacher_forcing(None, labels)["target"]}
        assert_close(found.scores[row, 0], log_probs(model, inputs, labels)[0, len(prompt) :].sum())
        np.testing.assert_array_equal(
            model.generate([prompt], **options).tokens[0], found.tokens[row]
        )


@pytest.mark.parametrize("explicit_mask", [False, True])
def test_a_source_of_features_is_masked(explicit_mask):
    model, frames = graphs.feature_model(explicit_mask), floats(2, 6, 3)
    real = np.arange(6) < np.array([[6], [2]])
    batch, alone = [frames[0], frames[1, :2]], frames[1:, :2]
    if explicit_mask:
        batch = {"source": frames, "source_mask": real}
        alone = {"source": alone, "source_mask": real[1:, :2]}
    together, apart = model.generate(batch), model.generate(alone)
    np.testing.assert_array_equal(together.tokens[1, :, :14], apart.tokens[0])
    assert_close(together.scores[1], apart.scores[0])


def test_a_front_end_that_needs_many_frames_is_tried_on_enough():
    inputs = {"source": keras.Input((None, 3), name="source"), "target": support.id_inputs()[1]}
    embed, memory = (
        kt.PositionalEmbedding(VOCAB, 8),
        keras.layers.Conv1D(8, 11, 2)(inputs["source"]),
    )
    logits = embed(kt.DecoderBlock(2, 8)(embed(inputs["target"]), memory), reverse=True)
    with pytest.warns(kt.DecodingWarning, match="no layer masks the source's padding"):
        scores = kt.Seq2Seq(inputs, logits).score(floats(1, 30, 3), [[5, END]])
    assert (scores.per_token < 0).all()


def test_a_subclassed_model_is_wrapped_and_searched_alike(model):
    class Opaque(keras.Model):
        def call(self, inputs):
            return model(inputs)

    found = kt.Seq2Seq.from_model(Opaque()).generate(SOURCE, max_length=6)
    np.testing.assert_array_equal(found.tokens, model.generate(SOURCE, max_length=6).tokens)


def test_a_plain_model_can_be_wrapped():
    source, target = support.id_inputs()
    plain = keras.Model([source, target], graphs.around()(source, target))
    labels = padded_ids([3, 5, 1])
    expected = log_probs(plain, list(support.teacher_forcing(SOURCE, labels).values()), labels)
    assert_close(kt.Seq2Seq.from_model(plain).score(SOURCE, labels).per_token, expected)


def test_a_decoder_may_start_with_the_pad_id():
    graph = graphs.around(positions={"mask_first": False, "pad_id": 1})
    model = graphs.model_of(graph, pad_id=1, start_id=1, end_id=0)
    found = model.generate([[5, 6, 7], [8]], max_length=5, length_penalty=0)
    assert_close(found.scores[:, 0], model.score([[5, 6, 7], [8]], found.tokens[:, 0]).per_sentence)


def test_a_learned_table_limits_the_lengths():
    model = graphs.model_of(graphs.around(positions={"positions": "learned", "max_length": 8}))
    assert model.generate(SOURCE, banned_tokens=[END]).tokens.shape[2] == 8
    with pytest.raises(kt.InputError, match=r"max_length=9 .*\(8\)"):
        model.generate(SOURCE, max_length=9)
    with pytest.raises(kt.InputError, match="length 9 .*max_length=8"):
        model.generate(padded_ids([9]))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_half_precision_is_cached_too(model, policy):
    half = support.small_model(dtype=policy)
    half.set_weights(model.get_weights())
    found = half.generate(SOURCE, max_length=4, length_penalty=0)
    assert_close(found.scores[:, 0], model.score(SOURCE, found.tokens[:, 0]).per_sentence, 0.1)


@pytest.mark.tensorflow
def test_generate_and_score_run_inside_a_users_function():
    import tensorflow as tf

    model, options = perturbed(support.small_model()), {"no_repeat_ngram_size": 2, "n_best": 2}

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32)] * 2)
    def serve(source, prefix):
        found = model.generate(source, prefix=prefix, **options)
        return found.tokens, model.score(source, found.tokens[:, 1]).per_sentence

    prefix = padded_ids([2, 0, 1])
    tokens, scores = serve(SOURCE, prefix)
    np.testing.assert_array_equal(tokens, model.generate(SOURCE, prefix=prefix, **options).tokens)
    assert_close(scores, model.score(SOURCE, tokens[:, 1]).per_sentence)


@pytest.mark.tensorflow
def test_sampling_inside_a_users_function_draws_anew_at_each_call():
    import tensorflow as tf

    model = support.small_model()
    generate = functools.partial(model.generate, temperature=5.0, min_length=6)
    sample = tf.function(lambda source: generate(source).tokens, autograph=False)
    assert not np.array_equal(sample(tf.constant(SOURCE)), sample(tf.constant(SOURCE)))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda m: m.generate([[4, 99]]), "id 99 .*vocab_size=11"),
        (lambda m: m.generate([4, 5]), r"must have shape \(None, None\). Received: \(2,\)"),
        (lambda m: m.generate(["A dog"]), "`translate` takes text"),
        (lambda m: m.generate(SOURCE, banned_tokens=[50]), "id 50 .*banned_tokens"),
        (lambda m: m.generate(SOURCE, prefix=[[4]]), "one row per sentence"),
        (lambda m: m.translate(["A dog"]), "no tokenizer"),
        (lambda m: m.fit({"source": SOURCE + 9, "target": SOURCE}, SOURCE), "out of range"),
    ],
)
def test_errors_quote_the_values(model, mistake, words):
    with pytest.raises(kt.InputError, match=words):
        mistake(model)
