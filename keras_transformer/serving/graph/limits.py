"""How much one row and one request may ask of an export, and the batching that fits them."""

import dataclasses
from typing import Any

from keras_transformer.decoding.options import DecodingOptions
from keras_transformer.model.translator import Translator

# The most rows that the server merges. A request's limits hold this many of the worst rows, so
# that one client can never use up another's share.
MERGED_ROWS = 32

_ROWS = 8192
_TEXT_BYTES = 2**23
_BYTES_PER_TOKEN = 16  # Over three times that of ordinary text.
_WORK = 2**21
_ATTENTION_SPAN = 128  # About the length at which attention has doubled a token's cost.
_LEAST_OUTPUT = 256
_ALLOWANCE = 64  # At least what the search's default cap adds, so that the limit never lowers it.


def work(tokens: Any) -> Any:
    """The cost of a row that reads and may write this many tokens in all."""
    return tokens + tokens * tokens // _ATTENTION_SPAN


@dataclasses.dataclass(frozen=True)
class Limits:
    """The first three hold for a row, and the others for a request."""

    text_bytes: int
    source_tokens: int
    output_tokens: int
    request_rows: int
    request_bytes: int  # of each text input, once its rows are cut
    request_work: int

    @classmethod
    def of(cls, translator: Translator, options: DecodingOptions) -> "Limits":
        source = translator.source_limit(options)
        default = max(int(source * options.max_length_ratio), options.min_length) + _ALLOWANCE
        output = options.max_length or max(default, _LEAST_OUTPUT)
        output = int(min(output, translator.generator.max_target_length or output))
        text_bytes = _BYTES_PER_TOKEN * int(max(source, output // 4, _LEAST_OUTPUT))
        return cls(
            text_bytes=text_bytes,
            source_tokens=int(source),
            output_tokens=output,
            request_rows=_ROWS,
            request_bytes=max(_TEXT_BYTES, MERGED_ROWS * text_bytes),
            request_work=max(_WORK, MERGED_ROWS * work(int(source) + output)),
        )


def batching_parameters(merges: bool) -> str:
    """TF Serving's `BatchingParameters`, as text. Unless it `merges`, each row runs alone."""
    rows = MERGED_ROWS if merges else 1
    return f"""\
# Read by a server started with --enable_batching --enable_per_model_batching_parameters.
max_batch_size {{ value: {_ROWS} }}
enable_large_batch_splitting {{ value: true }}
max_execution_batch_size {{ value: {rows} }}
max_enqueued_batches {{ value: {2 * _ROWS // rows} }}
batch_timeout_micros {{ value: 2000 }}
pad_variable_length_inputs: true
"""
