"""Flags and variables, parsed once into a frozen value."""

from sidecar.config.parser import ConfigError, parse_config
from sidecar.config.settings import Config

__all__ = ["Config", "ConfigError", "parse_config"]
