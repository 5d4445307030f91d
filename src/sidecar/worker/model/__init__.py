"""The model's small files: whether the frontend can load them, and what card they make."""

import asyncio
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sidecar.common import Role, printable
from sidecar.common.tasks import wait_until
from sidecar.dynamo_io.cards import Card, CardWatch
from sidecar.worker.config import Config
from sidecar.worker.model import chats
from sidecar.worker.model.private_frontend import (
    ChildReport,
    Json,
    PrivateFrontend,
    run_private,
    tell_parent,
)
from sidecar.worker.model.sources import ModelUnusable, locate_model
from sidecar.worker.model.templates import ChatTemplate, file_for_frontend, read_template
from sidecar.worker.model.tokenizer import NO_TOKENIZER_FILE, Vocabulary, read_vocabulary

logger = logging.getLogger(__name__)

_NO_TEMPLATE = re.compile("chat_template field is required|does not contain a prompt formatter")
# The frontend names its own copy of a file.
_CACHE_FOLDER = re.compile(r"\S*/by-slug/\S*/")
_FAILING_CHATS = {
    "plain": "the frontend cannot render even a plain chat with the chat template, so every chat "
    "gets a 400; `trtllm-sidecar check-model` says why",
    "null content": "the chat template cannot take a tool call with `content: null`, which is how "
    "OpenAI's clients send one back, so such chats get a 400; `trtllm-sidecar check-model` has the "
    "remedy",
}


async def _failing_chat(frontend: PrivateFrontend, name: str) -> str | None:
    async def fails(body: Json) -> bool:
        return not (await frontend.chat(name, body)).request

    if await fails({"messages": [chats.USER]}):
        return "plain"
    if await fails(chats.tool_turn(None)) and not await fails(chats.tool_turn("")):
        return "null content"
    return None


async def load_in_child(job: Json) -> None:
    """Registers a card, and has a private frontend load it and render two chats."""
    card = Card(**job["card"])
    frontend = PrivateFrontend()
    endpoint = await frontend.add(card)
    watch = CardWatch(endpoint)
    await wait_until(watch.read)
    tell_parent(card=(await watch.read())[endpoint.worker_id])
    if job["loads"]:
        frontend.start()
        await frontend.loaded([card.model_name], None)
        is_chat = "chat" in card.endpoint_types
        failing = await _failing_chat(frontend, card.model_name) if is_chat else None
        tell_parent(result={"failing_chat": failing})


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    # How a model card names that folder.
    path: str
    # The routes that the frontend can serve with them, of those that were asked for.
    endpoint_types: tuple[str, ...]
    vocabulary: Vocabulary
    # A model card for these files, which holds their checksums. Without the check it is empty.
    card: dict[str, Any]
    warnings: tuple[str, ...]
    template: ChatTemplate | None
    # For the card, in place of the model's own.
    template_file: str | None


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
        card = await describe_files(config, folder, template_file)
    elif config.verify_model:
        has_tools = bool(template and "tools" in template.features)
        card, types = await _verify(config, folder, template_file, warnings, has_tools=has_tools)
    vocabulary = await asyncio.to_thread(read_vocabulary, folder)
    if not vocabulary.decoder:
        warnings.append(NO_TOKENIZER_FILE)
    return ModelFiles(
        folder, path, types, vocabulary, card, tuple(warnings), template, template_file
    )


async def describe_files(config: Config, folder: Path, template_file: str | None) -> Json:
    """Dynamo's card for them."""
    return (await _load(config, folder, template_file, "")).card


async def _verify(
    config: Config, folder: Path, template_file: str | None, warnings: list[str], *, has_tools: bool
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The card, and the routes that work."""
    types = config.endpoint_types
    report = await _load(
        config, folder, template_file, "chat" if "chat" in types else "completions"
    )
    if not report.card.get("tokenizer"):
        raise ModelUnusable(
            f"{folder} has no tokenizer.json or tiktoken file, so the frontend cannot load the "
            "model",
            "add one, as transformers' save_pretrained writes it, or correct --model-path",
        )
    if report.error and _NO_TEMPLATE.search(report.error.cause) and "completions" in types:
        types = ("completions",)
        report = await _load(config, folder, template_file, "completions")
        warnings.append(
            f"chat is off, and only completions are served, since {config.model_path} has no chat "
            "template; --custom-jinja-template supplies one"
        )
    if report.error:
        raise _explain(config, folder, report.error.cause)
    if report.result is None:
        warnings.append(
            "the check that the frontend can load the model did not finish; it needs a writable "
            "folder for temporary files, and --verify-model=false leaves it out"
        )
    elif (failing := report.result["failing_chat"]) == "plain" or (failing and has_tools):
        warnings.append(_FAILING_CHATS[failing])
    elif failing:
        # A model without tools makes no calls that a client could send back.
        logger.info("%s", _FAILING_CHATS[failing])
    return report.card, types


def _explain(config: Config, folder: Path, error: str) -> ModelUnusable:
    cause = printable(_CACHE_FOLDER.sub("", error), 400)
    if _NO_TEMPLATE.search(error):
        return ModelUnusable(
            f"{folder} has no chat template, in tokenizer_config.json or chat_template.jinja",
            "pass --custom-jinja-template, or --endpoint-types completions",
        )
    if "structural_tag." in error:
        return ModelUnusable(
            f"the frontend cannot load an option of --dyn-structural-tag ({cause})",
            "leave it out, or set DYN_PARSER_VERSION=2 for the frontend and for this sidecar",
        )
    if error.startswith("prompt_formatter"):
        files = config.custom_jinja_template or "tokenizer_config.json or chat_template.jinja"
        return ModelUnusable(
            f"the frontend cannot read the chat template in {files} ({cause})",
            "correct it, or pass another with --custom-jinja-template, or --endpoint-types "
            "completions",
        )
    return ModelUnusable(
        f"the frontend cannot load the model in {folder} ({cause})",
        "fetch or correct that file. For a frontend that reads models in another way, pass "
        "--verify-model=false",
    )


async def _load(config: Config, folder: Path, template_file: str | None, route: str) -> ChildReport:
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
    if config.dyn_structural_tag and config.is_given("dyn_structural_tag"):
        card["runtime"] = {
            "structural_tag": config.dyn_tool_call_parser and config.dyn_structural_tag,
            "tool_call_parser": config.dyn_tool_call_parser,
            "reasoning_parser": config.dyn_reasoning_parser,
        }
    report = await run_private(f"{__name__}:load_in_child", {"card": card, "loads": bool(route)})
    if not report.card:
        cause = printable(report.error or "the process that reads it ended early", 400)
        raise ModelUnusable(
            f"Dynamo cannot describe the model in {folder} ({cause})",
            "the folder needs config.json and tokenizer.json, so add what is missing or correct "
            "--model-path",
        )
    return report
