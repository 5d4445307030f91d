"""What a model's makers intend, where no flag says otherwise: its parsers and its sampling."""

import asyncio
import fcntl
import hashlib
import json
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.metadata import version
from os import environ
from typing import Any

import msgspec

from sidecar.common import Role, printable
from sidecar.dynamo_io.offers import parser_names, runtime_version
from sidecar.worker.config import PARSER_SETTINGS, Config
from sidecar.worker.model import ModelFiles, describe_files
from sidecar.worker.model.private_frontend import Json, run_private
from sidecar.worker.model.readers import Notation, harmony_markers
from sidecar.worker.model.sources import ModelUnusable, assets_folder, read_json
from sidecar.worker.model.templates import ChatTemplate, file_for_frontend, read_template

logger = logging.getLogger(__name__)

FOUND_SETTINGS = (*PARSER_SETTINGS, "dyn_default_thinking_mode")
# Those that vLLM takes from generation_config.json.
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# TensorRT-LLM's names for reasoning parsers, where they differ from Dynamo's by more than a dash.
_ENGINES_NAMES = {
    "nano_v3": "nemotron_nano",
    "qwen3_5": "qwen3",
    "minimax_m2_append_think": "minimax_append_think",
}
# gpt-oss's template wants a thought as `thinking`, and a call with no content beside that. The
# frontend would put it into the content, between <think> and </think>.
_PAST_THOUGHTS = """\
{%- set past = namespace(turns=[]) %}
{%- for turn in messages %}
  {%- set thought = turn.reasoning_content or "" %}
  {%- set thought = thought if thought is string else thought | join("\\n") %}
  {%- if thought and turn.tool_calls %}
    {%- set whole = thought ~ "\\n" ~ (turn.content or "") %}
    {%- set turn = dict(turn, content="", thinking=whole | trim) %}
  {%- endif %}
  {%- set past.turns = (past.turns + [turn]) | list %}
{%- endfor %}
{%- set messages = past.turns -%}
"""
_NOTHING_FOUND: Json = {
    "settings": dict.fromkeys(FOUND_SETTINGS),
    "offers_tools": False,
    "thinks": False,
    "calls": {},
}
_NAME_ONE = "name one if the model's makers do, and see `trtllm-sidecar check-model`"


@dataclass(frozen=True)
class ModelDefaults:
    # By the name of each setting.
    settings: Mapping[str, object]
    sampling: Mapping[str, object]
    # No parser fits, or the template leaves tools out, so that the model would never see them.
    refuses_tools: bool
    # With a copy of the template that gives gpt-oss its past thoughts.
    amended: ModelFiles | None
    notation: Notation
    warnings: tuple[str, ...]


async def with_tools_mark(config: Config, model: ModelFiles) -> ModelFiles | None:
    """A worker never sees `tools`, and the frontend gives no reason when a template refuses a chat.
    So a copy of the template puts a mark before a prompt with tools, which we then refuse."""
    # A worker that serves only completions has not read the template.
    template = model.template or read_template(model.folder, None)
    vocabulary = model.vocabulary
    if not (template and vocabulary.tools_mark):
        return None
    text = "".join(vocabulary.added[token].content for token in vocabulary.tools_mark)
    quoted = json.dumps(text, ensure_ascii=False)
    return await _with_preface(config, model, f'{{{{ {quoted} if tools else "" }}}}', template)


async def find_defaults(config: Config, model: ModelFiles) -> ModelDefaults:
    generation = read_json(model.folder / "generation_config.json")
    sampling = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
    found = await _search_once(config, model) if _needs_search(config, model) else _NOTHING_FOUND
    settings = found["settings"]
    lacks = {name: not (settings[name] or config.is_given(name)) for name in PARSER_SETTINGS}
    warnings = []
    if found["thinks"] and lacks["dyn_reasoning_parser"]:
        warnings.append(f"no reasoning parser fits, so thinking comes as content; {_NAME_ONE}")
    if found["offers_tools"] and lacks["dyn_tool_call_parser"]:
        warnings.append(f"no tool-call parser fits, so tools cannot be served; {_NAME_ONE}")
    serves_tools = config.is_given("dyn_tool_call_parser") or (
        found["offers_tools"] and settings["dyn_tool_call_parser"]
    )
    refuses_tools = _serves_chats(config, model) and not serves_tools
    amended = None
    if model.template and harmony_markers(model.vocabulary):
        amended = await _with_preface(config, model, _PAST_THOUGHTS, model.template)
    notation = msgspec.convert(found["calls"], Notation)
    return ModelDefaults(settings, sampling, refuses_tools, amended, notation, tuple(warnings))


def _serves_chats(config: Config, model: ModelFiles) -> bool:
    return config.disaggregation_mode is not Role.PREFILL and "chat" in model.endpoint_types


def _needs_search(config: Config, model: ModelFiles) -> bool:
    if not _serves_chats(config, model):
        return False
    template = model.template
    has_plain_template = template and not template.features and "tool_calls" not in template.as_one
    thinks = config.dyn_reasoning_parser or (
        _hint(config) and not config.is_given("dyn_reasoning_parser")
    )
    lacks_mode = thinks and not config.is_given("dyn_default_thinking_mode")
    is_told = all(map(config.is_given, PARSER_SETTINGS)) and not config.verify_model
    return bool(lacks_mode) or not (has_plain_template or is_told)


def _hint(config: Config) -> str | None:
    name = str(config.engine_args.get("reasoning_parser") or "").replace("-", "_")
    name = _ENGINES_NAMES.get(name, name)
    return name if name and name in parser_names(for_tools=False) else None


async def _search_once(config: Config, model: ModelFiles) -> Json:
    """For all the sidecars of this host, and all their starts."""
    choices = {
        "named": {name: getattr(config, name) for name in PARSER_SETTINGS if config.is_given(name)},
        "hint": _hint(config),
    }
    job = choices | {
        "folder": str(model.folder),
        "custom_template": config.custom_jinja_template,
        "template_file": model.template_file,
    }
    path = assets_folder() / f"parsers-{_cache_key(model, choices)}.json"
    with ExitStack() as cleanup:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            cache = cleanup.enter_context(path.open("a+"))
            await asyncio.to_thread(fcntl.flock, cache, fcntl.LOCK_EX)
        except OSError as error:
            logger.info("the parsers cannot be kept in %s (%s)", path.parent, error.strerror)
            return await _search(job)
        cache.seek(0)
        # A writer that was killed leaves no whole line.
        if not (line := cache.readline()).endswith("\n"):
            line = json.dumps(await _search(job)) + "\n"
            cache.truncate(0)
            cache.write(line)
        return dict(json.loads(line))


def _cache_key(model: ModelFiles, choices: Json) -> str:
    versions = runtime_version(), version("trtllm-sidecar"), environ.get("DYN_PARSER_VERSION")
    names = "config.json", "generation_config.json", "tokenizer_config.json"
    files = [read_json(model.folder / name) for name in names]
    facts = versions, choices, files, model.template, model.vocabulary.added
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


async def _search(job: dict[str, Any]) -> Json:
    logger.info("finding the model's parsers")
    report = await run_private("sidecar.worker.model.search:search_in_child", job)
    if not report.result:
        cause = printable(report.error or "it did not finish")
        raise ModelUnusable(
            f"the search for the model's parsers has failed: {cause}",
            "or pass --dyn-tool-call-parser, --dyn-reasoning-parser and "
            "--dyn-default-thinking-mode, each with a name or none",
        )
    return report.result


async def _with_preface(
    config: Config, model: ModelFiles, preface: str, template: ChatTemplate
) -> ModelFiles:
    path = file_for_frontend(ChatTemplate(preface + template.as_one, is_read_alike=False), None)
    card = await describe_files(config, model.folder, path) if model.card else {}
    return replace(model, template_file=path, card=card)
