"""From a checkpoint's chat template, which is code, to a `ChatFormat`, which is data.

The template is run on trial conversations. The text that it puts between two messages is the
marker for their pair of roles, and a marker is kept only if it gives the template's own text in
every trial.
"""

import itertools
import json
import re
import subprocess
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from keras_transformer.errors import InputError, cause, import_extra
from keras_transformer.pretrained.checkpoint import Checkpoint
from keras_transformer.tokenizers.chat import ROLES, ChatFormat, Marker, role_pairs

Roles = tuple[str, ...]
Trial = tuple[Roles, tuple[str, ...]]  # With each message's content.
Markers = dict[tuple[str, str], Marker]

_LONGEST_TEMPLATE, _MOST_WORDS = 100_000, 1000
_TURNS = [("user", "assistant") * count + ("user",) for count in (0, 1, 2, 12)]
_ORDINARY = [*_TURNS, *(("system", *roles) for roles in _TURNS)]
_SHORT = [("user",), ("user", "assistant", "user"), ("system", "user")]
_ANY = [roles for size in range(1, 5) for roles in itertools.product(ROLES, repeat=size)]
_CONVERSATIONS = list(dict.fromkeys(_ORDINARY + _ANY))  # The likeliest first.
_BEFORE, _AFTER = "\u2003", "\u2002"  # Blanks that no template writes. They show where one trims.
_AWKWARD = "Mixed \"Case\" & <b>'é'</b>  \\ {{ x }}\r\n\n" * 30


def read_chat_format(checkpoint: Checkpoint) -> ChatFormat | None:
    """A model whose template is refused can still be prompted, so that is no error yet."""
    if (template := _template(checkpoint)) is None:
        return None
    import_extra("jinja2", "pretrained", "Reading a chat template")
    try:
        return chat_format(template, checkpoint.named_tokens())
    except InputError as error:
        refusal = f"its chat template cannot be stored as fixed markers ({error})"
        warnings.warn(f"`chat` will not work with this model: {refusal}.", stacklevel=5)
        return ChatFormat(refusal=refusal)


def _template(checkpoint: Checkpoint) -> object:
    if checkpoint.has("chat_template.jinja"):
        return checkpoint.path("chat_template.jinja").read_text("utf-8", "replace")
    template = checkpoint.optional_settings("tokenizer_config.json").get("chat_template")
    if isinstance(template, list):  # Several, by name.
        named = (x for x in template if isinstance(x, dict) and x.get("name") == "default")
        return next(named, {}).get("template", template)
    return template


def chat_format(template: object, tokens: dict[str, str]) -> ChatFormat:
    if not (isinstance(template, str) and len(template) <= _LONGEST_TEMPLATE):
        raise InputError(f"it must be one text of at most {_LONGEST_TEMPLATE:,} characters")
    learning = [_trial(roles, _BEFORE, _AFTER) for roles in _CONVERSATIONS]
    trials = learning + _testing(template)
    blanks = [_blanked(roles, at) for roles in _SHORT for at in range(len(roles))]
    texts = _rendered(template, tokens, trials + blanks)

    markers: Markers = {}
    for trial in learning:
        markers |= {pair: x for pair, x in _seen(trial, texts).items() if pair not in markers}
    for trial in sorted(trials, key=lambda trial: _CONVERSATIONS.index(trial[0])):
        if _differs(trial, markers, texts):  # The least likely of its markers goes.
            del markers[next(pair for pair in reversed(markers) if pair in role_pairs(trial[0]))]
    if not markers.keys() >= set(role_pairs(["user"])):
        raise InputError("what it writes depends on the words of a message")
    return ChatFormat(markers, not any(_differs(x, markers, texts) for x in blanks), refusal="")


def _testing(template: str) -> list[Trial]:
    """A template that looks for a word in a message, such as "</think>", has it in quotes."""
    found = re.findall(r"""(?<=['"])[^'"]{1,40}(?=['"])""", template)
    words = list(dict.fromkeys(word for word in found if word.strip()))[:_MOST_WORDS]
    forms = ("", ""), (f" \n\t{_AWKWARD}{' '.join(words)}", ".\n ")
    trials = [_trial(roles, *form) for roles in _CONVERSATIONS for form in forms]
    return trials + [(roles, (word,) * len(roles)) for roles in _SHORT for word in words]


def _trial(roles: Roles, before: str, after: str) -> Trial:
    return roles, tuple(f"{before}Zq{at}qZ{after}" for at in range(len(roles)))


def _blanked(roles: Roles, blank: int) -> Trial:
    return roles, tuple("" if at == blank else "Zq" for at in range(len(roles)))


def _seen(trial: Trial, texts: dict[Trial, str]) -> Markers:
    """The text around its messages, if that shows each of them once."""
    gaps, pairs = re.split(r"Zq\d+qZ", texts.get(trial, "")), role_pairs(trial[0])
    if len(gaps) != len(pairs):
        return {}
    return {
        pair: Marker(gap.strip(_BEFORE + _AFTER), _AFTER not in gap, _BEFORE not in gap)
        for pair, gap in zip(pairs, gaps, strict=True)
    }


def _differs(trial: Trial, markers: Markers, texts: dict[Trial, str]) -> bool:
    """Whether the markers would write it, and otherwise than the template does."""
    roles, contents = trial
    if not markers.keys() >= set(role_pairs(roles)):
        return False
    around = [markers[pair] for pair in role_pairs(roles)]
    written = around[0].text
    for content, (before, after) in zip(contents, itertools.pairwise(around), strict=True):
        content = content.lstrip() if before.trims_after else content
        written += (content.rstrip() if after.trims_before else content) + after.text
    return written != texts.get(trial)


def _rendered(template: str, tokens: dict[str, str], trials: Sequence[Trial]) -> dict[Trial, str]:
    """The text of each trial that the template takes. It must take the first."""
    conversations = [
        [{"role": role, "content": content} for role, content in zip(*trial, strict=True)]
        for trial in trials
    ]
    job = json.dumps([template, {**tokens, "tools": None, "documents": None}, conversations])
    command = [sys.executable, "-P", str(Path(__file__).with_name("template_sandbox.py"))]
    done = subprocess.run(command, input=job, capture_output=True, text=True, check=False)
    if done.returncode:
        raise InputError(cause(done.stderr[-200:]) or "it takes too long to run")
    results = json.loads(done.stdout)
    if "error" in results[0]:
        raise InputError(cause(results[0]["error"]))
    return {trial: x["text"] for trial, x in zip(trials, results, strict=True) if "text" in x}
