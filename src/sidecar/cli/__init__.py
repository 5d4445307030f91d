"""The `trtllm-sidecar` command. Each subcommand is a module with a `main(argv) -> int`."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Iterable

# Imported on demand, so that serving never loads what only another command needs.
_COMMANDS = (
    "serve",
    "up",
    "status",
    "cordon",
    "uncordon",
    "check-model",
    "doctor",
    "lm-eval",
    "fake-engine",
)


def flags_of(parser: argparse.ArgumentParser) -> list[str]:
    return [flag for action in parser._actions for flag in action.option_strings]


def refuse(problems: Iterable[str]) -> int:
    for problem in problems:
        print(f"trtllm-sidecar: {problem}", file=sys.stderr)
    return 2


def exit_on_sigterm() -> None:
    """By an exception, so that temporary folders and child processes are cleaned up."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def main() -> None:
    # These libraries write straight to stderr, past DYN_LOG and its JSON lines.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    argv = sys.argv[1:]
    command = argv.pop(0) if argv and argv[0] in _COMMANDS else "serve"
    sys.exit(importlib.import_module(f"sidecar.cli.{command.replace('-', '_')}").main(argv))
