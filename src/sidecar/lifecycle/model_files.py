"""Fetches what the frontend needs of a model: tokenizer, template and configuration."""

import asyncio
import importlib.util
import logging
import re
from pathlib import Path

from dynamo._core import fetch_model

from sidecar.text import printable

logger = logging.getLogger(__name__)

_NEEDED_FILE = re.compile(
    r"(\w*config|\w*tokens\w*|vocab)\.json|(tokenizer|chat_template)\.\w+|merges\.txt|.*tiktoken.*"
)


class ModelFilesMissing(Exception):
    pass


def _fetch_with_hub_client(model: str) -> None:
    from huggingface_hub import hf_hub_download, model_info

    # Not snapshot_download, which needs a listing route that mirrors may lack.
    for file in model_info(model).siblings or ():
        if _NEEDED_FILE.fullmatch(file.rfilename):
            hf_hub_download(model, file.rfilename)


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
