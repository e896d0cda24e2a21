"""Translates standard input with a LiteRT export, line for line.

    python translate.py FOLDER < english.txt

A LiteRT file sees only ids. So a line that the model's steps on text would rewrite, such as one
with two sentences or a number, is refused: its output is blank, and the exit status is 1.

It needs `ai-edge-litert` and `sentencepiece`, and neither TensorFlow nor keras_transformer.
"""

import argparse
import json
import re
import string
import sys
import unicodedata
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter

ORDINARY_SIGNS = ".,;:!?¿¡。、，！？'’\"-"
# A stop, a break or a tag with more behind it; or an indent or a bullet.
SEVERAL_PARTS = re.compile(r"[.!?…。！？؟۔।॥\t\r\n<].*\w|^\W* |^\(?\w+\) ")


class Found(NamedTuple):
    score: float
    tokens: list[int]  # With the end token, unless the length cap came first.


class Searcher:
    """Beam search on a file's two signatures. With a beam of 1 it is greedy."""

    def __init__(self, folder: Path, threads: int = 1) -> None:
        self.settings = SimpleNamespace(**json.loads((folder / "translation.json").read_bytes()))
        self.options = SimpleNamespace(**self.settings.options)
        interpreter = Interpreter(str(folder / "model.tflite"), num_threads=threads)
        self._ends = [self.settings.end_id, *getattr(self.options, "end_tokens", ())]
        self._encode, self._step = map(interpreter.get_signature_runner, ("encode", "step"))

    def search(self, source: list[int] | np.ndarray) -> Found:
        """The best output for one source of ids, or of frames of features."""
        beam, state, cap = self.options.beam_size, self._start(source), self._cap(len(source))
        proven = self.options.stop_rule == "proven"
        count = (1 + len(self._ends)) * beam if beam > 1 else 1
        live, sums, finished = [[]], np.zeros(1, "float32"), []
        for length in range(1, cap + 1):
            state |= self._step(**state)  # Each `cache_` output is the next step's input.
            rows = zip(state.pop("log_probs"), live, strict=False)
            totals = sums[:, None] + [
                self._allowed(log_probs, tokens) for log_probs, tokens in rows
            ]

            # More than the beam, since each hypothesis may end here and a full beam must go on.
            kept = []
            for rank, (row, token) in enumerate(_highest(totals, count)):
                if token not in self._ends and length < cap:
                    kept.append((row, token))
                elif proven or rank < beam:
                    score = self._score(totals[row, token], length)
                    finished.append(Found(score, [*live[row], token]))
            finished.sort(key=lambda found: -found.score)
            if not kept:
                break
            parents, tokens = zip(*kept[:beam], strict=True)
            live, sums = (
                [[*live[row], token] for row, token in kept[:beam]],
                totals[parents, tokens],
            )
            if self._is_over(finished, sums[0], length, cap):
                break
            state["parents"][: len(live)], state["tokens"][: len(live)] = parents, tokens
            state["index"][0] = length
        return finished[0] if finished else Found(-1e9, [])

    def _start(self, source: list[int] | np.ndarray) -> dict[str, np.ndarray]:
        """The step's inputs: what the encoder gives, the start token, and zeros for the rest."""
        wanted = self._encode.get_input_details()["source"]
        padded = np.full(wanted["shape"], self.settings.source_padding, wanted["dtype"])
        if not 0 < len(source) <= padded.shape[1]:
            raise ValueError(f"A source's length is 1 to {padded.shape[1]}, not {len(source)}.")
        padded[0, : len(source)] = source
        inputs = self._step.get_input_details().items()
        state = {name: np.zeros(x["shape"], x["dtype"]) for name, x in inputs}
        state["tokens"][:] = self.settings.start_id
        return state | self._encode(source=padded)

    def _cap(self, source_length: int) -> int:
        options, opening = self.options, len(self.settings.target_start)
        usual = max(int(source_length * options.max_length_ratio), options.min_length, opening) + 10
        return min(options.max_length or usual, self.settings.output_tokens)

    def _allowed(self, log_probs: np.ndarray, tokens: list[int]) -> np.ndarray:
        """One hypothesis's log-probabilities, with minus infinity for what may not come next."""
        options, settings = self.options, self.settings
        if forced := settings.target_start[len(tokens) :]:
            return np.where(np.arange(len(log_probs)) == forced[0], log_probs, -np.inf)
        counts_start = getattr(options, "repetition_formula", None) == "transformers"
        log_probs[[settings.start_id] * counts_start + tokens] *= options.repetition_penalty
        banned = [settings.pad_id, *options.banned_tokens]
        if len(tokens) < options.min_length:
            banned += self._ends
        if size := options.no_repeat_ngram_size:
            runs = (tokens[at : at + size] for at in range(len(tokens) - size + 1))
            banned += [run[-1] for run in runs if run[:-1] == tokens[len(tokens) - size + 1 :]]
        log_probs[banned] = -np.inf
        return log_probs

    def _score(self, log_prob: float, length: int) -> float:
        base = (5 + length) / 6 if self.options.length_formula == "gnmt" else length
        return float(log_prob) / base**self.options.length_penalty

    def _is_over(self, finished: list[Found], best_sum: float, length: int, cap: int) -> bool:
        rule, beam = self.options.stop_rule, self.options.beam_size
        if (
            rule == "proven"
        ):  # A sum only falls, so it scores best if it ends at once or at the cap.
            reachable = max(self._score(best_sum, length + 1), self._score(best_sum, cap))
            return bool(finished) and reachable <= finished[0].score
        return len(finished) >= beam and (
            rule == "when_full" or self._score(best_sum, length) <= finished[beam - 1].score
        )


def _highest(totals: np.ndarray, count: int) -> list[tuple[int, int]]:
    """The rows and columns of the highest possible entries, best first."""
    flat = totals.ravel()
    cells = np.argpartition(flat, -min(count, flat.size))[-count:].tolist()
    cells.sort(key=lambda cell: (-flat[cell], cell))
    return [divmod(cell, totals.shape[1]) for cell in cells if flat[cell] > -np.inf]


def step_needed(text: str, options: SimpleNamespace, letters: set[str]) -> str | None:
    """The name of a step on text that the model has, unless it is sure to leave this text alone."""
    words = re.findall(r"[^\W\d_][\w'’-]*", text)
    initials = "".join(word[0] for word in words)
    signs = set(options.source_signs or ORDINARY_SIGNS) & set(ORDINARY_SIGNS) | {" "}
    scripts = tuple("CJK" if x == "Han" else x.upper() for x in options.source_scripts) or ("",)
    are_plain = (
        unicodedata.name(x, "").startswith(scripts) if x.isalpha() else x in signs for x in text
    )
    has_foreign_name = any(
        word[0].isupper() and not word.isascii() and set(word.lower()) - letters for word in words
    )
    applies = {
        "split_sentences": SEVERAL_PARTS.search(text) or not initials,
        "match_case": text.isupper() or (len(initials) > 2 and initials.isupper()),
        "protect_spans": not all(are_plain) or has_foreign_name or re.search(r"\w[.:]\w", text),
        "glossary": any(term.lower() in text.lower() for term, _ in options.glossary),
    }
    return next((name for name in applies if getattr(options, name) and applies[name]), None)


class Translator(Searcher):
    """Adds text, for a model whose tokenizers are SentencePiece's."""

    def __init__(self, folder: Path, threads: int = 1) -> None:
        from sentencepiece import SentencePieceProcessor

        super().__init__(folder, threads)
        sides = ("source", "target")
        files = [folder / f"{side}_tokenizer" / "sentencepiece.model" for side in sides]
        self._reader, self._writer = (SentencePieceProcessor(str(file)) for file in files)
        read, self._written = (
            json.loads((folder / f"{x}_vocabulary.json").read_bytes()) for x in sides
        )
        self._ids = {piece: token for token, piece in enumerate(read)}
        own = getattr(self.options, "source_letters", None)
        self._letters = set(string.printable + ("".join(read) if own is None else own))

    def translate(self, text: str) -> tuple[str, list[str]]:
        """The output, and a warning for each thing that was cut or not understood."""
        settings, warnings = self.settings, []
        pieces = self._reader.encode(text.strip(" \t\n\v\f\r"), out_type=str)
        if not pieces:
            return "", warnings
        if step := step_needed(text.rstrip(), self.options, self._letters):
            raise ValueError(f"it needs the model's `{step}`, which only a SavedModel can do")
        unknown = self._ids.get("<unk>")
        if not all(piece in self._ids for piece in pieces):
            warnings.append("some of it is outside the vocabulary")
        ids = settings.source_start + [self._ids.get(piece, unknown) for piece in pieces]
        if len(ids) > (room := self.options.max_source_length - len(settings.source_end)):
            warnings.append(f"only its first {room} tokens were read")
        tokens = self.search(ids[:room] + settings.source_end).tokens
        if not set(tokens[-1:]) & set(self._ends):
            warnings.append("the output was cut at its length cap")
        written = [self._written[token] for token in tokens if token not in self._ends]
        output = self._writer.decode_pieces(written).replace("▁", " ").strip(" ")
        return output if "\ufffd" in text else output.replace("\ufffd", ""), warnings


def main() -> None:
    parser = argparse.ArgumentParser(description="Translates standard input, line for line.")
    parser.add_argument("folder", type=Path, help="written by `export --format litert`")
    parser.add_argument("--threads", type=int, default=1, metavar="N")
    flags = parser.parse_args()
    try:
        translator = Translator(flags.folder, flags.threads)
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: this takes a LiteRT export with SentencePiece tokenizers: {error}")
    refused = False
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            output, warnings = translator.translate(line.decode("utf-8-sig", "replace"))
        except ValueError as error:
            print(f"error: line {number}: {error}", file=sys.stderr)
            output, warnings, refused = "", [], True
        for warning in warnings:
            print(f"warning: line {number}: {warning}", file=sys.stderr)
        sys.stdout.buffer.write(f"{' '.join(output.splitlines())}\n".encode())
        sys.stdout.buffer.flush()
    sys.exit(int(refused))


if __name__ == "__main__":
    main()
