"""Flags and variables, parsed once into a frozen value."""

from sidecar.worker.config.parser import ConfigError, parse_config
from sidecar.worker.config.settings import Config

__all__ = ["Config", "ConfigError", "parse_config"]
