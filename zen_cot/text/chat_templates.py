"""Renders Jinja chat templates as `transformers` does, and builds the ones that are saved."""

import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from zen_cot.errors import InputError, get_first_line

OPEN_THINK_TAG = re.compile(r"<think>\s*\Z")
_EMPTY_THINK_BLOCK = re.compile(r"(?:<think>\s*)?</think>\s*\Z")


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    """Jinja source, and the special tokens that it can reference, such as `bos_token`."""

    source: str
    special_tokens: Mapping[str, str]

    def render(self, contents: Sequence[str], system: str = "", **variables: Any) -> str:
        """Renders alternating user and assistant messages, in Jinja's sandbox."""
        messages = [
            {"role": "assistant" if index % 2 else "user", "content": content}
            for index, content in enumerate(contents)
        ]
        if system:
            messages.insert(0, {"role": "system", "content": system})
        defaults = {
            "tools": None,
            "documents": None,
            "add_generation_prompt": len(contents) % 2 > 0,
        }
        try:
            template = _compile_template(self.source)
            return template.render(
                {**self.special_tokens, **defaults, **variables}, messages=messages
            )
        except Exception as error:  # A template's expressions can raise any exception.
            raise InputError(
                f"chat_template cannot be rendered: {get_first_line(error)}"
            ) from error

    def render_prompt(self, problem: str) -> str:
        return self.render([problem])

    def find_turn_terminator(self) -> str:
        """Returns the text that follows the last assistant message, or "" if there is none."""
        try:
            _, reply, terminator = self.render(["{problem}", "{reply}"]).rpartition("{reply}")
        except InputError:  # The template accepts only conversations that end with a user message.
            return ""
        return terminator.strip() if reply else ""

    def adapt_for_training(self) -> "ChatTemplate":
        """Returns a template whose single-message prompt has a fixed date and no empty think block.

        The chain supplies the think block. Other conversations render as before.
        """
        dates: dict[str, str] = {}
        prompt = self.render(
            ["{problem}"],
            strftime_now=lambda pattern: dates.setdefault(pattern, _format_current_time(pattern)),
        )
        empty_block = _EMPTY_THINK_BLOCK.search(prompt)
        if not dates and not empty_block:
            return self
        body = _embed_source(self.source)
        source = (
            "{% if messages | length == 1 and add_generation_prompt and not tools %}"
            "{% macro strftime_now(pattern) %}{{ " + _quote(dates) + "[pattern] }}{% endmacro %}"
            "{% set trained_prompt %}" + body + "{% endset %}"
            "{{ trained_prompt.removesuffix("
            + _quote(empty_block[0] if empty_block else "")
            + ") }}"
            "{% else %}" + body + "{% endif %}"
        )
        return dataclasses.replace(self, source=source)

    def disable_thinking(self) -> "ChatTemplate":
        """Returns a template after whose prompt a reasoning model answers immediately."""
        source = "{% set enable_thinking = false %}" + _embed_source(self.source)
        if OPEN_THINK_TAG.search(dataclasses.replace(self, source=source).render_prompt("")):
            source += "{{ " + _quote("\n</think>\n\n") + " }}"
        return dataclasses.replace(self, source=source)


def build_source(start: str, before: str, after: str, end: str) -> str:
    """Returns a chat template that renders one user message as `start + before + ... + after`.

    System messages are prepended to the next user message, and `end` terminates assistant turns.
    """
    start, before, after, end = map(_quote, (start, before, after, end))
    lines = [
        "{{- " + start + " -}}",
        '{%- set state = namespace(system="") -%}',
        "{%- for message in messages -%}",
        '  {%- if message.role == "assistant" -%}',
        "    {{- message.content ~ " + end + " -}}",
        '  {%- elif message.role in ("system", "developer") and not loop.last -%}',
        '    {%- set state.system = state.system ~ message.content ~ "\\n\\n" -%}',
        "  {%- else -%}",
        "    {{- " + before + " ~ state.system ~ message.content ~ " + after + " -}}",
        '    {%- set state.system = "" -%}',
        "  {%- endif -%}",
        "{%- endfor -%}",
    ]
    return "\n".join(lines)


def _quote(value: Any) -> str:
    """Returns a Jinja literal, so that no part of `value` is parsed as template syntax."""
    return json.dumps(value, ensure_ascii=False)


def _embed_source(source: str) -> str:
    """Returns `source` padded so that enclosing block tags do not change its whitespace."""
    return "\n" + re.sub(r"\r?\n\Z", "", source) + '{{ "" }}'


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks assistant tokens for `transformers`, and renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True)
        )


@functools.cache
def _compile_template(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _serialize_json
    functions: dict[str, Callable[[str], str]] = {
        "raise_exception": _raise_template_error,
        "strftime_now": _format_current_time,
    }
    return environment.from_string(source, functions)


def _serialize_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's `tojson`, neither escapes HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_current_time(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
