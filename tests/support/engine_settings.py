"""Targets as the fake engine reports them, for tests that need no server."""

from sidecar.fake_engine import EngineOptions, identity
from sidecar.openengine.info import EngineInfo
from sidecar.openengine.settings import EngineSettings


def settings_of(multimodal=False, **options):
    settings = EngineOptions(**options)
    facts = EngineInfo(identity.server_info(settings, "id"), identity.model_info(settings), "toy")
    return EngineSettings(facts, settings.context_length, multimodal, settings.dp_size)
