"""A script that renders a chat template as transformers does, in Jinja's sandbox.

The sandbox keeps a stranger's template from files and from Python, but not from looping forever
or filling the memory. So this runs as a process of its own, under limits, and imports nothing
from the package. It reads a job as JSON, and writes a text or an error for each conversation.
"""

import contextlib
import functools
import json
import resource
import sys
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox

_LIMITS = {resource.RLIMIT_CPU: 5, resource.RLIMIT_AS: 2**30, resource.RLIMIT_CORE: 0}
_LONGEST_TEXT = 2**20


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` only shows transformers which text is the assistant's."""

    tags = {"generation"}

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.cache
def _compiled(template: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = _fail
    sandbox.globals["strftime_now"] = lambda _: _fail("it writes today's date")
    return sandbox.from_string(template)


def _rendered(template: str, variables: dict[str, Any], messages: Any) -> dict[str, str]:
    try:
        text = _compiled(template).render(variables, messages=messages, add_generation_prompt=True)
        return {"text": text} if len(text) <= _LONGEST_TEXT else _fail("its text is too long")
    except Exception as error:  # A template can fail in any way.
        return {"error": str(error)[:300] or type(error).__name__}


if __name__ == "__main__":
    for limit, most in _LIMITS.items():
        with contextlib.suppress(ValueError):  # It is lower already, or this system has none.
            resource.setrlimit(limit, (most, most))
    template, variables, conversations = json.load(sys.stdin)
    json.dump([_rendered(template, variables, x) for x in conversations], sys.stdout)
