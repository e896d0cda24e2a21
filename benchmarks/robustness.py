"""Rewrites a test set as people write, and measures how much of the answers survives.

Typos, spans and tags are made here in other ways than in training, so that a model gains nothing
from knowing those.
"""

import argparse
import random
import re
import string
from collections.abc import Callable, Sequence
from typing import Any

import sacrebleu

import keras_transformer as kt
from keras_transformer.translation.alignment import Lexicon

JOINED, CASES = 6, 300
Pair = tuple[str, str]

FRAMES = (
    "Please call {} before you leave.|I sent {} to my brother yesterday.|The answer is {}.|"
    "Hello {}, how are you?|We found {} in the last message.|{} is not what I asked for.|"
    "You have {} new messages.|Write to {} or ask your teacher.|Did you really say {}?|"
    "The train leaves at {} every morning.|She paid {} for the ticket, but he paid nothing.|"
    "Thank you for your help {}|Take {} and give {} to me.|It changed from {} to {} last year."
)


def digits(rng: random.Random, count: int) -> str:
    return str(rng.randrange(10 ** (count - 1), 10**count))


def letters(rng: random.Random, count: int) -> str:
    return "".join(rng.choices(string.ascii_lowercase, k=count))


SPANS: list[Callable[[random.Random], str]] = [
    lambda rng: digits(rng, rng.randint(1, 7)),
    lambda rng: f"${digits(rng, 1)},{digits(rng, 3)}.{digits(rng, 2)}",
    lambda rng: f"{rng.randrange(24)}:{digits(rng, 2)}",
    lambda rng: f"{letters(rng, 2).upper()}-{digits(rng, 4)}{letters(rng, 1).upper()}",
    lambda rng: f"https://{letters(rng, 6)}.example/{letters(rng, 4)}?id={digits(rng, 2)}",
    lambda rng: f"{letters(rng, 5)}.{letters(rng, 4)}@example.org",
    lambda rng: rng.choice(["{name}", "{0}", "{{user}}", "%s", "%d", "%1$d", "%(count)s"]),
    lambda rng: rng.choice(["🎉", "👍🏽", "❤️", "🇪🇸", "👩‍🚀"]),
    lambda rng: rng.choice(["Москва", "東京", "Αθήνα", "مرحبا", "서울", "नमस्ते"]),
]


def with_typos(text: str, rng: random.Random) -> str:
    def mistyped(word: re.Match[str]) -> str:
        if rng.random() >= 0.1:
            return word[0]
        keys, at = list(word[0]), rng.randrange(len(word[0]))
        wrong = [[], [letters(rng, 1)], [keys[at], letters(rng, 1)]]
        if rng.random() < 0.25 and at:
            keys[at - 1 : at + 1] = keys[at], keys[at - 1]
        else:
            keys[at : at + 1] = rng.choice(wrong)
        return "".join(keys)

    return re.sub("[A-Za-z]+", mistyped, text)


def in_groups(lines: Sequence[str]) -> list[str]:
    return [" ".join(lines[at : at + JOINED]) for at in range(0, len(lines), JOINED)]


def bleu(outputs: Sequence[str], references: Sequence[str], lowercase: bool = False) -> float:
    return sacrebleu.corpus_bleu(outputs, [references], lowercase=lowercase, force=True).score


def share(flags: Sequence[bool]) -> str:
    return f"{100 * sum(flags) / len(flags):.1f}% of {len(flags):,}"


class Trial:
    def __init__(self, model: kt.Seq2Seq, pairs: list[Pair], options: dict[str, Any]) -> None:
        self.model, self.options, self.rng = model, options, random.Random(0)
        self.sources, self.targets = map(list, zip(*pairs, strict=True))
        self.clean = self.translate(self.sources)

    def replies(self, texts: list[str], **options: Any) -> list[tuple[str, bool]]:
        """Each answer, and whether its status is 0."""
        settings = self.model.translator.options(self.options | options)
        found = self.model.translator.replies(texts, None, settings)
        return [(ranked[0].text, status == kt.Status.OK) for ranked, status in found]

    def translate(self, texts: list[str]) -> list[str]:
        return [text for text, _ in self.replies(texts)]

    def kept(self, name: str, change: Callable[[str], str], **scoring: Any) -> list[str]:
        outputs = self.translate(list(map(change, self.sources)))
        now, before = (bleu(x, self.targets, **scoring) for x in (outputs, self.clean))
        print(f"{name}: BLEU {now:.2f} of {before:.2f}, {100 * now / before:.1f}%")
        return outputs

    def whole_sentences(self) -> None:
        print(f"Clean: BLEU {bleu(self.clean, self.targets):.2f}")
        references = in_groups(self.targets)
        now = bleu(self.translate(in_groups(self.sources)), references)
        before = bleu(in_groups(self.clean), references)
        print(f"Six to a line: BLEU {now:.2f} of {before:.2f}, {100 * now / before:.1f}%")
        outputs = self.kept("Capitals", str.upper, lowercase=True)
        print(f"  answered in capitals: {share([text == text.upper() for text in outputs])}")
        outputs = self.kept("Title Case", string.capwords, lowercase=True)
        print(f"  answered so: {share([not re.search(' [a-zñá-ú]', text) for text in outputs])}")
        self.kept("Lower case", str.lower, lowercase=True)
        self.kept("One typo in ten words", lambda text: with_typos(text, self.rng))
        bare = [[text.removesuffix(".") for text in side] for side in (self.sources, self.targets)]
        outputs = [[x.removesuffix(".") for x in y] for y in (self.translate(bare[0]), self.clean)]
        now, before = (bleu(each, bare[1]) for each in outputs)
        print(f"No full stop, scored without: BLEU {now:.2f} of {before:.2f}, {now / before:.1%}")

    def spans(self) -> None:
        frames = self.rng.choices(FRAMES.split("|"), k=CASES)
        values = [[self.rng.choice(SPANS)(self.rng) for _ in range(x.count("{}"))] for x in frames]
        texts = [frame.format(*own) for frame, own in zip(frames, values, strict=True)]
        cases = list(zip(texts, values, self.replies(texts), strict=True))
        once = [all(out.count(x) == text.count(x) for x in own) for text, own, (out, _) in cases]
        placed = [flag and ok for flag, (*_, (_, ok)) in zip(once, cases, strict=True)]
        print(f"Spans once and unchanged: {share(once)}; with status 0: {share(placed)}")

    def known_words(self, lexicon: Lexicon) -> list[tuple[int, str, str]]:
        """Sentences with a word whose translation stands in the reference and the clean answer."""
        found = []
        for at, texts in enumerate(zip(self.sources, self.targets, self.clean, strict=True)):
            source, target, output = map(words, texts)
            for here, there in lexicon.links(source, target).items():
                if min(len(source[here]), len(target[there])) > 3 and target[there] in output:
                    found.append((at, source[here], target[there]))
                    break
        return self.rng.sample(found, min(CASES, len(found)))

    def tags(self, known: list[tuple[int, str, str]]) -> None:
        texts = [
            re.sub(rf"(?i)\b{word}\b", r"<b>\g<0></b>", self.sources[at]) for at, word, _ in known
        ]
        outputs = self.translate(texts)
        inside = [re.fullmatch("[^<]*<b>([^<]+)</b>[^<]*", text) for text in outputs]
        print(f"Tags once and in order: {share([bool(x) for x in inside])}")
        cases = zip(known, outputs, inside, strict=True)
        right = [
            bool(x) and word in words(x[1]) for (*_, word), out, x in cases if word in words(out)
        ]
        print(f"  around the right word, where the answer has that word: {share(right)}")

    def glossary(self, known: list[tuple[int, str, str]]) -> None:
        """With the reference's own word as the term, so that BLEU shows how the rest reads."""
        found = [self.replies([self.sources[at]], glossary={a: b})[0] for at, a, b in known]
        placed = [ok and b in words(text) for (text, ok), (*_, b) in zip(found, known, strict=True)]
        targets, clean = ([side[at] for at, *_ in known] for side in (self.targets, self.clean))
        now, before = bleu([text for text, _ in found], targets), bleu(clean, targets)
        print(f"Terms placed: {share(placed)}; BLEU {now:.2f}, and {before:.2f} without")


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("test", help="pairs, with English sources")
    parser.add_argument("--train", required=True, help="pairs from which to learn words' meanings")
    parser.add_argument("--length-penalty", type=float)
    arguments = parser.parse_args()
    options = {"length_penalty": arguments.length_penalty} if arguments.length_penalty else {}
    trial = Trial(kt.load_model(arguments.model), list(kt.read_pairs(arguments.test)), options)
    trial.whole_sentences()
    trial.spans()
    pairs = kt.read_pairs(arguments.train)
    known = trial.known_words(Lexicon((words(source), words(target)) for source, target in pairs))
    trial.tags(known)
    if trial.model.decoding.protect_spans:
        trial.glossary(known)


if __name__ == "__main__":
    main()
