"""Writes api.md from the docstrings of the public names."""

import dataclasses
import enum
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras_transformer as kt

SECTIONS = {
    "layers": "Layers",
    "model": "Models",
    "decoding": "Search",
    "tokenizers": "Tokenizers",
    "data": "Files and batches",
    "fitting": "Fitting",
    "training": "Runs",
    "serving": "Exports",
    "pretrained": "Pretrained models",
    "inspection": "Attention maps",
    "errors": "Errors and warnings",
}
KERAS_HOOKS = {"call", "build", "get_config", "from_config", "start_decoding"}


def is_ours(item: Any) -> bool:
    return getattr(item, "__module__", "").startswith("keras_transformer")


def heading(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    text = f"{name}{inspect.Signature(parameters)}"
    return textwrap.fill(text, 100, subsequent_indent="    ")


def indented(doc: str | None) -> Iterator[str]:
    if doc:
        yield textwrap.indent(inspect.cleandoc(doc), "    ")


def members(kind: type) -> Iterator[str]:
    """The documented methods and properties that the class or one of our bases defines."""
    own = {k: v for base in filter(is_ours, kind.__mro__[::-1]) for k, v in vars(base).items()}
    for name, member in own.items():
        function = getattr(member, "__func__", member)
        if (name.startswith("_") and name != "__call__") or name in KERAS_HOOKS:
            continue
        if isinstance(member, property) and member.__doc__:
            yield "\n".join([f".{name}", *indented(member.__doc__)])
        elif inspect.isfunction(function) and function.__doc__:
            yield "\n".join([heading(f".{name}", getattr(kind, name)), *indented(function.__doc__)])


def entry(name: str) -> str:
    item = getattr(kt, name)
    if not inspect.isclass(item):
        parts = ["\n".join([heading(name, item), *indented(item.__doc__)])]
    elif issubclass(item, enum.Enum):
        values = ", ".join(f"{member.name} = {member.value}" for member in item)
        parts = ["\n".join([f"{name}: {values}", *indented(item.__doc__)])]
    else:
        has_init = is_ours(item.__init__) or dataclasses.is_dataclass(item)
        first = heading(name, item.__init__) if has_init else name
        docs = [*indented(item.__doc__), *indented(item.__init__.__doc__ if has_init else None)]
        parts = [first + "\n" + "\n\n".join(docs), *members(item)]
    return f"### {name}\n\n```text\n" + "\n\n".join(parts) + "\n```\n"


def section(name: str) -> str:
    package = getattr(kt, name).__module__.split(".")[1]
    return "serving" if package == "status" else package


def reference() -> str:
    parts = ["# API reference\n\nEvery name is an attribute of `keras_transformer`.\n"]
    for package, title in SECTIONS.items():
        names = [n for n in kt.__all__ if section(n) == package]
        parts += [f"## {title}\n", *map(entry, names)]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), "utf-8")
