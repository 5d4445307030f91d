"""Targets as the fake engine reports them, for tests that need no server."""

from sidecar.fake_engine import EngineOptions, identity
from sidecar.openengine.facts import EngineFacts
from sidecar.translate.request import Target


def target_of(multimodal=False, **options):
    settings = EngineOptions(**options)
    facts = EngineFacts(identity.server_info(settings, "id"), identity.model_info(settings), "toy")
    return Target(facts, settings.window, multimodal, settings.dp_size)
