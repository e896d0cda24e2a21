"""The steps that take text as people write it to the model, and back. Each is a `Step`."""

import dataclasses
import functools

from keras_transformer.requests.reading import Text
from keras_transformer.requests.request import Answer, Pipeline, Request, Rewritten
from keras_transformer.tokenizers.base import BaseTokenizer
from keras_transformer.translation.options import TEXT_STEPS, TextOptions
from keras_transformer.translation.passages import Passages
from keras_transformer.translation.plain import Plain


def by_sentence(request: Request, options: TextOptions, pipeline: Pipeline) -> Rewritten | None:
    """Comes first, since it also cleans the text for any step that follows."""
    if not (isinstance(request.source, Text) and any(getattr(options, x) for x in TEXT_STEPS)):
        return None
    request, reader = pipeline.open(request)
    passages = Passages(request.source, reader, options)
    return passages.request(request), passages.joined


def made_plain(request: Request, options: TextOptions, pipeline: Pipeline) -> Rewritten | None:
    """Folds each sentence's case, and takes out its spans and terms."""
    if not (isinstance(request.source, Text) and (options.match_case or options.protect_spans)):
        return None
    if options.protect_spans and options.source_letters is None:
        letters = _letters_in(pipeline.intake.source_tokenizer)
        options = dataclasses.replace(options, source_letters=letters)
    prefixes, limit = request.target and request.target.strings, pipeline.limits.source_tokens
    plain = Plain(request.source.strings, prefixes, options, limit, pipeline.strings)

    def restored(answer: Answer) -> Answer:
        outputs, status = plain.restored(answer.outputs, answer.status)
        return answer._replace(outputs=outputs, status=status)

    target = request.target and Text(plain.prefixes)
    return request._replace(source=Text(plain.sources), target=target), restored


@functools.lru_cache(maxsize=4)
def _letters_in(tokenizer: BaseTokenizer) -> str:
    """Those beyond ASCII that have a case, and that the vocabulary need not spell in bytes."""
    letters = set("".join(tokenizer.pieces(range(tokenizer.vocab_size))).lower())
    return "".join(sorted(x for x in letters if x.isalpha() and x.islower() and not x.isascii()))


STEPS = (by_sentence, made_plain)
