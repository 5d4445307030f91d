"""A stand-in for TensorRT-LLM's OpenEngine server, with its rejections and oddities."""

from sidecar.fake_engine.faults import Fault
from sidecar.fake_engine.options import EngineOptions
from sidecar.fake_engine.scripted import scripted_tokens, write_toy_model
from sidecar.fake_engine.server import FakeEngine

__all__ = ["EngineOptions", "FakeEngine", "Fault", "scripted_tokens", "write_toy_model"]
