"""Fetches what the frontend needs of a model: tokenizer, template and configuration."""

import asyncio
import importlib.util
import logging
from pathlib import Path

from dynamo._core import fetch_model

from sidecar.text import printable

logger = logging.getLogger(__name__)

_NEEDED_FILES = [
    "*config.json",
    "tokenizer.*",
    "chat_template.*",
    "*tokens*.json",
    "vocab.json",
    "merges.txt",
    "*tiktoken*",
]


class ModelFilesMissing(Exception):
    pass


def _fetch_with_hub_client(model: str) -> None:
    from huggingface_hub import snapshot_download

    snapshot_download(model, allow_patterns=_NEEDED_FILES)


async def fetch_model_files(model: str) -> None:
    """Fills the Hugging Face cache, where registration then finds the files."""
    if Path(model).is_dir():
        return
    logger.info("fetching the tokenizer files of %s", model)
    try:
        try:
            await fetch_model(model, ignore_weights=True)
        except Exception:
            # Dynamo's downloader fails on mirrors that send no ETag. The hub's own client copes.
            if importlib.util.find_spec("huggingface_hub") is None:
                raise
            await asyncio.to_thread(_fetch_with_hub_client, model)
    except Exception as error:
        raise ModelFilesMissing(
            f"{model} is not a folder, and fetching it from Hugging Face failed "
            f"({printable(error, 300)}); check --model-path and HF_TOKEN, or install "
            "huggingface_hub if you use a mirror"
        ) from error
