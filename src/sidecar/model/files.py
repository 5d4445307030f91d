"""Finds out whether the frontend can load a model's files, and what card they make."""

import asyncio
import json
import logging
import os
import re
import site
import sys
import tempfile
from asyncio.subprocess import Process
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sidecar.common import Role, printable
from sidecar.common.tasks import run_together
from sidecar.common.vocabulary import Vocabulary
from sidecar.config import Config
from sidecar.dynamo_io.servers import ON_LOOPBACK
from sidecar.model.sources import ModelUnusable, locate_model
from sidecar.model.templates import ChatTemplate, file_for_frontend, read_template
from sidecar.model.tokenizer import NO_TOKENIZER_FILE, read_vocabulary

logger = logging.getLogger(__name__)

_NO_TEMPLATE = re.compile("chat_template field is required|does not contain a prompt formatter")
# The frontend names its own copy of a file.
_CACHE_FOLDER = re.compile(r"\S*/by-slug/\S*/")
# It takes about a second, and far longer from a cold network disk.
_TRIAL_TIMEOUT_SECS = 120
_MAX_LINE_BYTES = 1 << 24
_TRIAL_VARIABLES = {"DYN_LOG": "error,dynamo_llm::discovery=warn", "DYN_LOGGING_JSONL": "1"}
# For the top of a template. Both Jinjas can run it.
NULL_REMEDY = (
    "{%- set kept = namespace(all=[]) %}{% for m in messages %}"
    "{% set kept.all = kept.all + [dict(m, content=m.content or '')] %}{% endfor %}"
    "{% set messages = kept.all %}"
)
_FAILING_CHATS = {
    "plain": "the frontend cannot render even a plain chat with the chat template, so every chat "
    "gets a 400; `trtllm-sidecar check-model` says why",
    "null content": "the chat template cannot take a tool call with `content: null`, which is how "
    "OpenAI's clients send one back, so such chats get a 400; `trtllm-sidecar check-model` has the "
    "remedy",
}


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    # How a model card names that folder.
    path: str
    # The routes that the frontend can serve with them, of those that were asked for.
    endpoint_types: tuple[str, ...]
    vocabulary: Vocabulary
    # A model card for these files, which holds their checksums. Without a trial it is empty.
    card: dict[str, Any]
    warnings: tuple[str, ...]
    template: ChatTemplate | None
    # For the card, in place of the model's own.
    template_file: str | None


@dataclass
class Trial:
    card: dict[str, Any] = field(default_factory=dict)
    # What the program has to say, once it is through.
    result: dict[str, Any] | None = None
    # Why the frontend cannot load the model.
    error: str | None = None
    # Such as a traceback.
    other_lines: list[str] = field(default_factory=list)


async def prepare_model(config: Config) -> ModelFiles:
    folder, path = await locate_model(config)
    types = config.endpoint_types
    card: dict[str, Any] = {}
    warnings: list[str] = []
    custom = config.custom_jinja_template
    template = read_template(folder, custom) if "chat" in types or custom else None
    template_file = file_for_frontend(template, custom)
    if template_file != custom:
        logger.info("the frontend would misread the chat template, so it gets %s", template_file)
    # The frontend reads no file of a prefill worker, or of one with no routes.
    if config.verify_model and (config.disaggregation_mode is Role.PREFILL or not types):
        card = (await _run_trial(config, folder, template_file, "")).card
    elif config.verify_model:
        has_tools = bool(template and "tools" in template.features)
        card, types = await _verify(config, folder, template_file, warnings, has_tools=has_tools)
    vocabulary = await asyncio.to_thread(read_vocabulary, folder)
    if not vocabulary.decoder:
        warnings.append(NO_TOKENIZER_FILE)
    for warning in warnings:
        logger.warning("%s", warning)
    return ModelFiles(
        folder, path, types, vocabulary, card, tuple(warnings), template, template_file
    )


async def _verify(
    config: Config, folder: Path, template_file: str | None, warnings: list[str], *, has_tools: bool
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The card, and the routes that work."""
    types = config.endpoint_types
    trial = await _run_trial(
        config, folder, template_file, "chat" if "chat" in types else "completions"
    )
    if not trial.card.get("tokenizer"):
        raise ModelUnusable(
            f"{folder} has no tokenizer.json or tiktoken file, so the frontend cannot load the "
            "model; add one, as transformers' save_pretrained writes it, or correct --model-path"
        )
    if trial.error and _NO_TEMPLATE.search(trial.error) and "completions" in types:
        types = ("completions",)
        trial = await _run_trial(config, folder, template_file, "completions")
        warnings.append(
            f"chat is off, and only completions are served, since {config.model_path} has no chat "
            "template; --custom-jinja-template supplies one"
        )
    if trial.error:
        raise ModelUnusable(_explain(config, folder, trial.error))
    if trial.result is None:
        warnings.append(
            "the check that the frontend can load the model did not finish; it needs a writable "
            "folder for temporary files, and --verify-model=false leaves it out"
        )
    elif (failing := trial.result["failing_chat"]) == "plain" or (failing and has_tools):
        warnings.append(_FAILING_CHATS[failing])
    elif failing:
        # A model without tools makes no calls that a client could send back.
        logger.info("%s", _FAILING_CHATS[failing])
    return trial.card, types


def _explain(config: Config, folder: Path, error: str) -> str:
    cause = printable(_CACHE_FOLDER.sub("", error), 400)
    if _NO_TEMPLATE.search(error):
        return (
            f"{folder} has no chat template, in tokenizer_config.json or chat_template.jinja; "
            "pass --custom-jinja-template, or --endpoint-types completions"
        )
    if "structural_tag." in error:
        return (
            f"the frontend cannot load an option of --dyn-structural-tag ({cause}); leave it out, "
            "or set DYN_PARSER_VERSION=2 for the frontend and for this sidecar"
        )
    if error.startswith("prompt_formatter"):
        files = config.custom_jinja_template or "tokenizer_config.json or chat_template.jinja"
        return (
            f"the frontend cannot read the chat template in {files} ({cause}); correct it, or "
            "pass another with --custom-jinja-template, or --endpoint-types completions"
        )
    return (
        f"the frontend cannot load the model in {folder} ({cause}); fetch or correct that file. "
        "For a frontend that reads models in another way, pass --verify-model=false"
    )


def _trial_variables() -> dict[str, str]:
    theirs = ("DYN_", "OTEL_", "NATS_", "ETCD_")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    # A worker that serves its files to the frontend by itself lists more of them in its card.
    if os.environ.get("DYN_SYSTEM_PORT", "").strip().isdigit():
        variables["DYN_SYSTEM_PORT"] = "0"
    for name in os.environ.keys() & {"DYN_SELF_HOST_METADATA", "DYN_PARSER_VERSION"}:
        variables[name] = os.environ[name]
    # The trial gets another HOME, and must still find packages that were installed under ours.
    variables["PYTHONUSERBASE"] = site.getuserbase()
    return variables | _TRIAL_VARIABLES | ON_LOOPBACK


async def _run_trial(config: Config, folder: Path, template_file: str | None, route: str) -> Trial:
    """With no `route`, the frontend is left out."""
    card: dict[str, object] = {
        "model_path": str(folder),
        "model_name": config.model_name,
        "endpoint_types": [route or "completions"],
        "template": template_file,
        "aliases": config.aliases,
        "router_mode": config.router_mode,
        "router_options": config.router_options,
    }
    if config.dyn_structural_tag and config.sources["dyn_structural_tag"] != "default":
        card["runtime"] = {
            "structural_tag": config.dyn_tool_call_parser and config.dyn_structural_tag,
            "tool_call_parser": config.dyn_tool_call_parser,
            "reasoning_parser": config.dyn_reasoning_parser,
        }
    trial = await run_private("sidecar.model.trial", {"card": card, "loads": bool(route)})
    if not trial.card:
        cause = printable(trial.error or "the process that reads it ended early", 400)
        raise ModelUnusable(
            f"Dynamo cannot describe the model in {folder} ({cause}); the folder needs "
            "config.json and tokenizer.json, so add what is missing or correct --model-path"
        )
    return trial


async def run_private(module: str, job: dict[str, Any]) -> Trial:
    """Runs a program that has a private frontend, to its result or the frontend's first refusal."""
    trial = Trial()
    variables = _trial_variables()
    with ExitStack() as cleanup:
        try:
            # The frontend copies the files into a cache there.
            variables["HOME"] = cleanup.enter_context(tempfile.TemporaryDirectory())
        except OSError:
            job = job | {"loads": False}
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", module, json.dumps(job)),
            env=variables,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            # On one pipe, a line of Dynamo's log could land in the middle of the program's.
            stderr=asyncio.subprocess.PIPE,
            limit=_MAX_LINE_BYTES,
        )
        try:
            assert process.stdout
            assert process.stderr
            readers = (_read(pipe, trial, process) for pipe in (process.stdout, process.stderr))
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(run_together(*readers), _TRIAL_TIMEOUT_SECS)
        finally:
            _end(process)
            await process.wait()
    if not trial.result and any(line.startswith("Traceback") for line in trial.other_lines):
        raise RuntimeError(f"the model's trial has crashed: {' | '.join(trial.other_lines[-3:])}")
    return trial


def _end(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()


async def _read(pipe: asyncio.StreamReader, trial: Trial, process: Process) -> None:
    async for line in pipe:
        try:
            fields = dict(json.loads(line))
        except (ValueError, TypeError):
            trial.other_lines.append(printable(line.decode(errors="replace").rstrip()))
            continue
        trial.card = fields.get("card", trial.card)
        if not (trial.result or trial.error):
            trial.result = fields.get("result")
            # Of the frontend's warnings, only one that a model failed to load names a group.
            trial.error = fields.get("error") if "group" in fields else fields.get("refusal")
            if trial.result or trial.error:
                _end(process)
