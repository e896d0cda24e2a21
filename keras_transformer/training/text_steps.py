"""Whether a run augments its pairs and its model splits sentences, and what the model stores."""

import random
from collections.abc import Callable, Iterable

from keras_transformer.model.options import DecodingOptions
from keras_transformer.requests.strings import MARK, Strings, as_strings, compiled
from keras_transformer.training.recipe import AUTO, CHOICES, Recipe
from keras_transformer.translation import spans
from keras_transformer.translation.augmentation import Pair
from keras_transformer.translation.case import Case
from keras_transformer.translation.sentences import marked

_SAMPLE = 2000
_LONGEST = 2000  # Characters of a side that are looked at.
_NEARLY_ALL = 0.85
_LIKE_LENGTH = 3  # The most that one side's bytes may be of the other's.
_ON = {
    "augment": "mixes in typos, tags and placeholders (--no-augment)",
    "split_sentences": "makes a model that splits paragraphs (--no-split-sentences)",
}


def sample_of(pairs: Iterable[Pair], count: int) -> list[Pair]:
    """Drawn evenly from the `count` pairs, and the same on every worker."""
    rng = random.Random(0)
    drawn = (pair for pair in pairs if rng.random() * count < _SAMPLE)
    return [(source[:_LONGEST], target[:_LONGEST]) for source, target in drawn]


def chosen(
    recipe: Recipe, init: DecodingOptions | None, sample: Callable[[], list[Pair]]
) -> dict[str, bool]:
    """For a new run, what the recipe leaves open. `init` are the options of the model it adapts."""
    left = {name: getattr(recipe, name) for name in CHOICES}
    left = {name: value for name, value in left.items() if not isinstance(value, bool)}
    if init is not None:
        had = {"augment": init.protect_spans, "split_sentences": init.split_sentences}
        return {name: had[name] for name in left}
    suits = AUTO in left.values() and are_translated_sentences(sample())
    return {name: suits and value == AUTO for name, value in left.items()}


def announcement(recipe: Recipe) -> str:
    """Empty unless either is on."""
    on = [words for name, words in _ON.items() if getattr(recipe, name)]
    return f"For text as people write it, the run {' and '.join(on)}." if on else ""


def are_translated_sentences(sample: list[Pair]) -> bool:
    """Not words, documents, formulas, summaries, or corrections within one language."""
    sample = [pair for pair in sample if all(map(str.strip, pair))]
    sources = as_strings(source.replace(MARK, " ").strip() for source, _ in sample)
    single = [MARK.encode() not in text for text in marked(sources, Strings())]
    words = [(_words(source), _words(target)) for source, target in sample]
    fitting = sum(
        one and len(source) > 1 and bool(target) and _are_alike_in_length(pair)
        for one, (source, target), pair in zip(single, words, sample, strict=True)
    )
    shared = sum(word in source for source, target in words for word in target)
    is_translated = 2 * shared < sum(len(target) for _, target in words)
    return is_translated and fitting >= _NEARLY_ALL * len(sample)


def _words(text: str) -> list[str]:
    """A letter of the Latin alphabet is not counted as one."""
    return [word for word in compiled(spans.WORD).findall(text.lower()) if len(word.encode()) > 1]


def _are_alike_in_length(pair: Pair) -> bool:
    shorter, longer = sorted(len(text.encode(errors="replace")) for text in pair)
    return longer <= _LIKE_LENGTH * shorter


def with_steps(recipe: Recipe, options: DecodingOptions, sample: list[Pair]) -> DecodingOptions:
    """The model's options, with the steps on text that go with the way in which it is trained."""
    options = options.replace(split_sentences=bool(recipe.split_sentences))
    if not recipe.augment:  # Placeholders that it has learned, it would now forget.
        off = {"protect_spans": False, "match_case": False, "glossary": ()}
        return options.replace(**off) if options.protect_spans else options
    sources = [source for source, _ in sample]
    case = Case.of(as_strings(text.replace(MARK, " ") for text in sources), Strings())
    scripts = spans.scripts_of(sources)
    return options.replace(
        protect_spans=True,
        # Where capitals are the corpus's own way, the model knows no other.
        match_case=bool(2 * (case.capitals | case.title).sum() <= len(sources)),
        source_scripts=tuple(dict.fromkeys((*options.source_scripts, *scripts))) if scripts else (),
        source_signs="".join(sorted({*options.source_signs, *spans.signs_of(sources)})),
    )
