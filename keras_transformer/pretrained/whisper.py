"""Whisper (Radford et al., 2022): log-mel frames, two convolutions, and blocks that norm first."""

import contextlib
import functools
import re
from typing import Any

import keras
import numpy as np

from keras_transformer.backend.tensors import Tensor
from keras_transformer.errors import InputError
from keras_transformer.layers.blocks import DecoderBlock, EncoderBlock
from keras_transformer.layers.embedding import TokenEmbedding
from keras_transformer.layers.log_mel import LogMel
from keras_transformer.layers.positions import PositionEncoding
from keras_transformer.layers.subsampling import Subsampling
from keras_transformer.model.assets import TextAssets
from keras_transformer.model.options import DecodingOptions
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.pretrained import bart
from keras_transformer.pretrained.checkpoint import Checkpoint, Settings
from keras_transformer.pretrained.generation import Generation
from keras_transformer.pretrained.name_table import NameTable
from keras_transformer.pretrained.vocabularies import read_byte_pairs
from keras_transformer.speech.instruction import DETECT, Instruction

ARCHITECTURES = ("WhisperForConditionalGeneration", "WhisperModel")

_TASKS = ("transcribe", "translate")
_LANGUAGE = re.compile(r"<\|([a-z]{2,3})\|>")
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")
_ENGLISH_ONLY_VOCABULARY = 51_864  # Such a model has the languages' tokens, but never saw them.
_OUTPUT = "proj_out.weight"


def check(config: Settings) -> None:
    config.choice("activation_function", bart.ACTIVATIONS)
    config.require(tie_word_embeddings=True)


class _Generation(Generation):
    handled = ("begin_suppress_tokens", "forced_decoder_ids")  # By the `Instruction`.


def build(checkpoint: Checkpoint, language: str | None, task: str | None) -> Seq2Seq:
    config, generation = checkpoint.config, _Generation(checkpoint)
    tokenizer = read_byte_pairs(checkpoint, **generation.special_ids, keeps_spaces=False)
    pieces = tokenizer.pieces(range(tokenizer.vocab_size))
    instruction = _instruction(config, generation.settings, pieces)
    front_end = _front_end(checkpoint)

    options = generation.options()
    longest = config["max_target_positions"] - 1 - len(instruction)
    timestamps = [token for token, piece in enumerate(pieces) if _TIMESTAMP.fullmatch(piece)]
    own_language, own_task = _own_choices(config, generation.settings, instruction)
    if instruction.languages:
        own_language, own_task = own_language or DETECT, own_task or _TASKS[0]
    options = options.replace(
        language=language or own_language,
        task=task or own_task,
        max_length=min(options.max_length or longest, longest),
        max_source_length=DecodingOptions.max_source_length,  # Which leaves it to the model.
        banned_tokens=sorted({*options.banned_tokens, *timestamps}),
    )
    instruction.check(options)

    names = NameTable(checkpoint.tensors())
    source = keras.Input((None,), name="source")
    target = keras.Input((None,), dtype="int32", name="target")
    logits = _logits(config, names, front_end(source), target)
    ids = tokenizer.pad_id, tokenizer.start_id, tokenizer.end_id
    logits = TextAssets(*ids, tokenizer, decoding=options, instruction=instruction)(logits)
    model = Seq2Seq({"source": source, "target": target}, logits, name="whisper")
    names.assign(model)
    return model


def _front_end(checkpoint: Checkpoint) -> LogMel:
    config, settings = checkpoint.config, checkpoint.optional_settings("preprocessor_config.json")
    if "feature_extractor" in (both := checkpoint.optional_settings("processor_config.json")):
        settings = Settings(both.file, both["feature_extractor"])
    settings.require(feature_size=config["num_mel_bins"], sampling_rate=16_000)
    settings.require(dither=0, padding_value=0)
    step, frames = settings.get("hop_length", 160), 2 * config["max_source_positions"]
    layer = LogMel(
        config["num_mel_bins"],
        seconds=settings.get("chunk_length", max(frames * step // 16_000, 1)),
        frame_length=settings.get("n_fft", 400),
        frame_step=step,
        name="log_mel",
    )
    if layer.num_frames != frames:
        cure = f"it must be half of the {layer.num_frames} frames that {settings.file} gives"
        raise config.unsupported("max_source_positions", cure)
    return layer


def _instruction(config: Settings, settings: Settings, pieces: list[str]) -> Instruction:
    def id_of(name: str) -> int:
        if f"<|{name}|>" not in pieces:
            raise InputError(f"The tokenizer lacks <|{name}|>. Save Whisper's own with the model.")
        return pieces.index(f"<|{name}|>")

    rest, blank_ids = (id_of("notimestamps"),), tuple(settings.get("begin_suppress_tokens", ()))
    if not settings.get("is_multilingual", config["vocab_size"] != _ENGLISH_ONLY_VOCABULARY):
        return Instruction(rest=rest, blank_ids=blank_ids)
    named = settings.get("lang_to_id") or {piece: token for token, piece in enumerate(pieces)}
    languages = {found[1]: named[found[0]] for found in map(_LANGUAGE.fullmatch, named) if found}
    return Instruction(languages, {task: id_of(task) for task in _TASKS}, rest, blank_ids)


def _own_choices(
    config: Settings, settings: Settings, instruction: Instruction
) -> tuple[str | None, str | None]:
    """The language and task that a fine-tuned checkpoint names, in either of two ways."""
    if "language" in settings or "task" in settings:
        return settings.get("language"), settings.get("task")
    forced = {token for _, token in (config | settings).get("forced_decoder_ids", ())}
    language, task = (
        next((name for name, token in ids.items() if token in forced), None)
        for ids in (instruction.languages, instruction.tasks)
    )
    return language, task


def _logits(config: Settings, names: NameTable, frames: Tensor, target: Tensor) -> Tensor:
    root, width = names.root, config["d_model"]
    for name, stride in {"conv1": 1, "conv2": 2}.items():
        layer = Subsampling(stride, filters=width, kernel_size=3, activation="gelu", name=name)
        frames = layer(frames)
        names.add_layer(f"{root}encoder.{name}", layer.convolution)
    memory = _stack(config, names, root, "encoder", frames)

    # No mask is needed where no position looks ahead. transformers ignores `scale_embedding`.
    embed = TokenEmbedding(config["vocab_size"], width, pad_id=None, scale=False, name="embedding")
    hidden = _stack(config, names, root, "decoder", embed(target), memory)
    names.add(table := f"{root}decoder.embed_tokens.weight", embed.embeddings)
    with contextlib.suppress(KeyError):
        if np.array_equal(names.tensors[_OUTPUT](), names.tensors[table]()):
            names.add_redundant(_OUTPUT)
    return embed(hidden, reverse=True)


def _stack(
    config: Settings, names: NameTable, root: str, side: str, x: Tensor, *memory: Tensor
) -> Tensor:
    options: dict[str, Any] = bart.block_options(side, config) | {"norm_first": True}
    kind, parts = (
        (DecoderBlock, bart.DECODER_BLOCK) if memory else (EncoderBlock, bart.ENCODER_BLOCK)
    )
    length = config["max_target_positions" if memory else "max_source_positions"]
    # The encoder's table holds sinusoids, which stay as they are.
    positions = PositionEncoding(
        "learned", length, trainable=bool(memory), name=f"{side}_positions"
    )
    x = keras.layers.Dropout(options["dropout"], name=f"{side}_dropout")(positions(x))
    names.add(f"{root}{side}.embed_positions.weight", positions.table)

    zeros = functools.partial(np.zeros, config["d_model"], "float32")
    for index in range(config[f"{side}_layers"]):
        block, path = kind(**options, name=f"{side}_{index}"), f"{root}{side}.layers.{index}"
        x = block(x, *memory)
        names.add_block(path, block, parts)
        # Whisper's keys have no bias. It would add the same to all of a query's scores.
        for part in filter(lambda part: part.endswith("k_proj"), parts):
            names.tensors.setdefault(f"{path}.{part}.bias", zeros)

    norm = keras.layers.LayerNormalization(epsilon=1e-5, name=f"{side}_norm")
    x = norm(x)
    names.add_layer(f"{root}{side}.layer_norm", norm)
    return x
