"""The chats with which a template is tried. Their words are rare, and so easy to find again."""

import json
from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]
Call = tuple[str, Json]

QUESTION = "Which quay has the tide?"
INSTRUCTION = "Speak as a harbour master."
THOUGHT = "The almanac lists every ebb."
ANSWER = "Berth seven floods first."
RESULT = "Slack water at dusk."
CALL: Call = ("read_tide", {"harbour": "Whitby"})
SECOND_CALL: Call = ("read_tide", {"harbour": "Oban", "days": 3})
NESTED_CALL: Call = (
    "plan_route",
    {"stops": [{"port": "Wick", "hours": 1.5}], "by_night": True, "note": 'a "calm" sea\nor none'},
)
BARE_CALL: Call = ("list_ports", {})
# Templates differ in which of these they read.
THINKING_SWITCHES = ("enable_thinking", "thinking")
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")


def _tool(name: str, about: str, **kinds: Json) -> Json:
    properties = {key: {**kind, "description": f"The {key}."} for key, kind in kinds.items()}
    parameters = {"type": "object", "properties": properties, "required": list(kinds)[:1]}
    function = {"name": name, "description": about, "parameters": parameters}
    return {"type": "function", "function": function}


_TEXT = {"type": "string"}
_STOP = {"type": "object", "properties": {"port": _TEXT, "hours": {"type": "number"}}}
TOOLS = [
    _tool("read_tide", "Reads a tide table.", harbour=_TEXT, days={"type": "integer"}),
    _tool(
        "plan_route",
        "Plans a voyage.",
        stops={"type": "array", "items": _STOP},
        by_night={"type": "boolean"},
        note=_TEXT,
    ),
    _tool("list_ports", "Lists the ports."),
]
USER = {"role": "user", "content": QUESTION}


def thinking(on: bool | None) -> Json:
    """A request's option. None leaves it to the template."""
    return {} if on is None else {"chat_template_kwargs": dict.fromkeys(THINKING_SWITCHES, on)}


def assistant(content: str | None, calls: Sequence[Call] = (), thought: str = "") -> Json:
    message: Json = {"role": "assistant", "content": content}
    if calls:
        message["tool_calls"] = [
            # Some templates insist on nine letters and digits.
            {
                "id": f"call0000{number}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments)},
            }
            for number, (name, arguments) in enumerate(calls)
        ]
    return message | (dict.fromkeys(_THOUGHT_KEYS, thought) if thought else {})


def tool_turn(content: str | None) -> Json:
    """A request with a call and its result."""
    turn = assistant(content, [CALL])
    result = {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": RESULT}
    return {"messages": [USER, turn, result], "tools": TOOLS}
