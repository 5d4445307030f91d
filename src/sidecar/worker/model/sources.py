"""Brings a model's tokenizer and configuration to this host. The weights are never fetched."""

import asyncio
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from sidecar.common import SidecarError, printable
from sidecar.dynamo_io.cards import fetch_model
from sidecar.dynamo_io.errors import DynamoError
from sidecar.worker.config import Config
from sidecar.worker.config.model_length import is_hub_error

logger = logging.getLogger(__name__)

TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
JSON_REMEDY = "fetch or correct that file, which must be JSON in UTF-8 without a byte-order mark"
_NEEDED_FILE = re.compile(
    r"(\w*config|\w*tokens\w*|vocab)\.json|(tokenizer|chat_template)\.\w+|merges\.txt|.*tiktoken.*"
)
_TOKENIZER_FILE = re.compile(r".*token.*|vocab\.json|merges\.txt|chat_template\.\w+")


class ModelUnusable(SidecarError):
    """The cause names the file."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, TypeError, ValueError) as error:
        cause = printable(error, 200)
        raise ModelUnusable(f"cannot read {path} ({cause})", JSON_REMEDY) from None


async def locate_model(config: Config) -> tuple[Path, str]:
    """The folder with the files, and the path by which a model card names them."""
    folder = await fetch_files(config.model_path, config.revision)
    if config.tokenizer:
        tokenizer = await fetch_files(config.tokenizer, flag="--tokenizer")
        combining = asyncio.get_running_loop().run_in_executor(
            None, _combine, config, folder, tokenizer
        )
        try:
            folder = await asyncio.shield(combining)
        finally:
            # A stop would otherwise leave its temporary folder behind.
            await asyncio.wait([combining])
    # Given an id, Dynamo would take all files from its main branch.
    return folder, str(folder) if config.revision or config.tokenizer else config.model_path


async def fetch_files(model: str, revision: str | None = None, flag: str = "--model-path") -> Path:
    """Fills the Hugging Face cache, where registration then finds the files."""
    if Path(model).is_dir():
        return Path(model)
    logger.info("fetching the tokenizer files of %s", model)
    folder = await _fetch_main_files(model, revision, flag)
    # transformers saves further templates only beside this file.
    if (folder / "chat_template.jinja").exists():
        await asyncio.to_thread(_fetch_tool_template, model, folder)
    return folder


def _fetch_tool_template(model: str, snapshot: Path) -> None:
    from huggingface_hub import constants, errors, hf_hub_download

    try:
        hf_hub_download(model, TOOL_TEMPLATE_FILE, revision=snapshot.name)
    except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        # Any other is the hub's word that there is no such file.
        is_unknown = isinstance(error, errors.LocalEntryNotFoundError) or not isinstance(
            error, errors.EntryNotFoundError
        )
        if is_unknown and not constants.HF_HUB_OFFLINE:
            logger.warning(
                "cannot find out whether %s has a further chat template for tools (%s)",
                *(model, printable(error, 200)),
            )


async def _fetch_main_files(model: str, revision: str | None, flag: str) -> Path:
    if not revision:
        try:
            return Path(await fetch_model(model))
        except DynamoError as error:
            # Workaround, to 1.7: it fails on mirrors that send no ETag.
            logger.info("Dynamo's downloader failed (%s), so Hugging Face's own is tried", error)
    try:
        return await asyncio.to_thread(_fetch_with_hub_client, model, revision)
    except Exception as error:
        if not is_hub_error(error):
            raise
        flags = f"{flag}, --revision" if revision else flag
        raise ModelUnusable(
            f"{model} is not a folder, and fetching it from Hugging Face failed "
            f"({printable(error, 300)})",
            f"check {flags} and HF_TOKEN",
        ) from error


def _fetch_with_hub_client(model: str, revision: str | None) -> Path:
    from huggingface_hub import constants, hf_hub_download, model_info

    if constants.HF_HUB_OFFLINE:
        config = hf_hub_download(model, "config.json", revision=revision, local_files_only=True)
        return Path(config).parent
    # Not snapshot_download, which needs a listing route that mirrors may lack.
    listed = [file.rfilename for file in model_info(model, revision=revision).siblings or ()]
    names = filter(_NEEDED_FILE.fullmatch, listed)
    paths = [hf_hub_download(model, name, revision=revision) for name in names]
    if not paths:
        raise FileNotFoundError("it has no config.json")
    return Path(paths[0]).parent


def assets_folder() -> Path:
    """For the files that we make for a card to name."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "trtllm-sidecar")


def _combine(config: Config, model: Path, tokenizer: Path) -> Path:
    """A card names one folder. Ours is named by its contents, so that peers agree on the path."""
    files = {path.name: path for path in _files_in(model) if "token" not in path.name}
    replacements = {p.name: p for p in _files_in(tokenizer) if _TOKENIZER_FILE.fullmatch(p.name)}
    if not any(name == "tokenizer.json" or "tiktoken" in name for name in replacements):
        raise ModelUnusable(
            f"{tokenizer} has no tokenizer.json or tiktoken file", "correct --tokenizer"
        )
    files |= replacements
    has_own_template = "chat_template.jinja" in replacements
    if (path := (tokenizer if has_own_template else model) / TOOL_TEMPLATE_FILE).exists():
        files[TOOL_TEMPLATE_FILE] = path
    # The path stands for the weights, of which the files say nothing.
    digest = hashlib.sha256(os.fsencode(f"{config.model_path}@{config.revision}"))
    parent = assets_folder()
    try:
        for name, path in sorted(files.items()):
            digest.update(os.fsencode(name) + hashlib.sha256(path.read_bytes()).digest())
        folder = parent / digest.hexdigest()[:16]
        if not folder.is_dir():
            _copy_at_once(files, folder)
    except OSError as error:
        raise ModelUnusable(
            f"cannot put the model's files and those of --tokenizer together in {parent} "
            f"({printable(error)})",
            "set HF_HOME to a writable folder",
        ) from error
    return folder


def _files_in(folder: Path) -> list[Path]:
    return [p for p in folder.iterdir() if p.is_file() and _NEEDED_FILE.fullmatch(p.name)]


def _copy_at_once(files: dict[str, Path], folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (draft := Path(scratch, "files")).mkdir()
        for name, path in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, draft / name)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():  # else another sidecar was quicker
                raise
