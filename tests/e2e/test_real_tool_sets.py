"""Every tool of some public MCP servers can be called, with arguments drawn from its schema."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis_jsonschema import from_schema

from tests.e2e.test_coding_agents import Fleet
from tests.support.conversations import Chat
from tests.support.grammars import verdicts
from tests.support.stack import Stack

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(600)]

# `make test-all` installs them. They list their tools without calling any service.
PROGRAMS = Path(sys.prefix, "mcp")
NOWHERE = "http://127.0.0.1:9"
SERVERS = {
    "git": (["mcp-server-git"], {}),
    "excel": (["excel-mcp-server", "stdio"], {}),
    "atlassian": (
        ["mcp-atlassian"],
        {
            "TOOLSETS": "all",
            **{f"{name}_URL": NOWHERE for name in ("JIRA", "CONFLUENCE")},
            **{f"{name}_PERSONAL_TOKEN": "unused" for name in ("JIRA", "CONFLUENCE")},
        },
    ),
}
_LIST_TOOLS = """
import asyncio, json, os, sys
from mcp import ClientSession, StdioServerParameters, stdio_client

async def main():
    server = StdioServerParameters(command=sys.argv[1], args=sys.argv[2:], env=dict(os.environ))
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        await session.initialize()
        print((await session.list_tools()).model_dump_json(by_alias=True))

asyncio.run(main())
"""


@cache
def functions_of(server):
    if not PROGRAMS.exists():
        pytest.skip("the MCP servers are not installed; `make test-all` does that")
    (program, *arguments), variables = SERVERS[server]
    own = PROGRAMS / program / "bin"
    command = [own / "python", "-c", _LIST_TOOLS, own / program, *arguments]
    quiet = {"FASTMCP_CHECK_FOR_UPDATES": "off"}
    listed = subprocess.check_output(command, env=variables | quiet, timeout=120)
    return [
        {"name": t["name"], "description": t["description"] or "", "parameters": t["inputSchema"]}
        for t in json.loads(listed)["tools"]
    ]


def closed(schema):
    """A model writes only the keys that a schema names, if it names any."""
    if isinstance(schema, list):
        return list(map(closed, schema))
    if not isinstance(schema, dict):
        # In a JSON schema's pattern, that is an ASCII digit.
        return schema.replace(r"\d", "[0-9]") if isinstance(schema, str) else schema
    inner = {key: closed(value) for key, value in schema.items() if key != "default"}
    is_object = schema.get("type") == "object" and "properties" in schema
    return {"additionalProperties": False} | inner if is_object else inner


def in_order(value, schema, root):
    """A model writes keys in the order of the schema."""
    if "$ref" in schema:
        schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
    for choice in schema.get("anyOf", ()):
        value = in_order(value, choice, root)
    if isinstance(value, list):
        return [in_order(item, schema.get("items") or {}, root) for item in value]
    if isinstance(value, float):
        # The manual names the digits that xgrammar allows a number with bounds.
        return (
            round(value, 3)
            if 0.001 < abs(value) < 1e9
            else 1.5
            if value > 0
            else schema.get("minimum", -1.5)
        )
    if not isinstance(value, dict):
        return value
    named = schema.get("properties", {})
    return {key: in_order(value[key], named[key], root) for key in named if key in value} | {
        key: in_order(item, {}, root) for key, item in value.items() if key not in named
    }


@pytest.fixture(scope="module", params=["qwen", "gpt-oss"])
def fleet(request, tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("tools")) as stack:
        yield Fleet(
            stack, request.param, max_seq_len=400_000, max_num_tokens=400_000, kv_blocks=20_000
        )


@pytest.mark.parametrize("server", SERVERS)
def test_every_tool_can_be_called_whether_offered_or_forced(fleet, server):
    functions = functions_of(server)
    assert len(functions) >= 10
    fleet.says("So.", call=(functions[0]["name"], {}))
    Chat(fleet.frontend, functions).ask("Go.", force="required")
    guided = fleet.engines[0].last_request["guided"]
    wrong = []
    for function in functions:
        schema = function["parameters"]

        @settings(max_examples=8, suppress_health_check=list(HealthCheck))
        @given(from_schema(closed(schema)))
        def is_served(arguments):
            call = (function["name"], in_order(arguments, schema, schema))  # noqa: B023
            text = fleet.says("So.", call=call)
            if Chat(fleet.frontend, [function]).ask("Go.").calls != [call]:  # noqa: B023
                wrong.append(("offered", call))
            if not all(found := verdicts(guided, text).values()):
                wrong.append(("forced", list(found), call))

        is_served()
    assert wrong == [], "\n".join(map(ascii, wrong))
