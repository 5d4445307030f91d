"""A constraint in gpt-oss's notation, which lets the model think on its analysis channel first."""

from collections.abc import Iterator
from typing import Any

from sidecar.worker.constraints import formats as f
from sidecar.worker.constraints.formats import Format
from sidecar.worker.model.readers import BEFORE_NAME

_NEXT = "<|end|><|start|>assistant"
_BODY = f.regex(r" ?(<\|constrain\|>)?(json)?<\|message\|>")
# The engine itself ends a constraint only with <|return|>.
_CALL_END = f.either(f.text("<|call|>"), f.NOTHING)


def _optional_message(channel: str) -> Format:
    return f.either(f.tag(f"<|channel|>{channel}<|message|>", f.ANY_TEXT, _NEXT), f.NOTHING)


def _call(name: Format, arguments: Format) -> Format:
    channel = f.text("<|channel|>commentary")
    recipient = f.sequence(f.text(" to=functions."), name)
    header = f.either(f.sequence(channel, recipient), f.sequence(recipient, channel))
    return f.sequence(header, _BODY, arguments)


def _calls_in(element: Any) -> Iterator[Format]:
    """The frontend has written them for the parser that stands in."""
    match element:
        case {"begin": str(begin), "content": {"elements": [*_, last]}} if BEFORE_NAME in begin:
            name = begin.partition(BEFORE_NAME)[2].removesuffix(":")
            yield f.sequence(_call(f.text(name), last), _CALL_END)
        case {"content": content}:
            yield from _calls_in(content)
        case {"elements": list(items)} | {"tags": list(items)}:
            for item in items:
                yield from _calls_in(item)


def in_harmony(answer: Format, *, is_free: bool, may_call: bool) -> Format:
    """`answer` has calls, or the form of a final answer. With `is_free`, any final answer will do
    too. With `may_call`, any call will."""
    calls = list(_calls_in(answer))
    final = f.ANY_REST if is_free else None if calls else answer
    if may_call:
        calls = [_call(f.regex(r"[\w.\-]+"), f.ANY_REST)]
    choices = [f.sequence(_optional_message("commentary"), f.either(*calls))] if calls else []
    if final:
        choices.append(f.sequence(f.text("<|channel|>final"), _BODY, final))
    return f.sequence(_optional_message("analysis"), f.either(*choices))
