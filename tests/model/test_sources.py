"""Fetching a model's small files from the real hub."""

import pytest

from sidecar.worker.model.sources import ModelUnusable, fetch_files

pytestmark = pytest.mark.integration

GRANITE = "ibm-granite/granite-4.0-350m"


async def test_a_revision_is_fetched_by_name_or_commit_and_a_wrong_one_is_named():
    folder = await fetch_files(GRANITE, "main")
    assert {"tokenizer.json", "chat_template.jinja"} <= {path.name for path in folder.iterdir()}
    assert await fetch_files(GRANITE, folder.name) == folder
    with pytest.raises(ModelUnusable, match="check --model-path, --revision"):
        await fetch_files(GRANITE, "no-such-branch")


async def test_offline_the_cache_is_used(monkeypatch):
    folder = await fetch_files(GRANITE, "main")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert await fetch_files(GRANITE, "main") == folder
