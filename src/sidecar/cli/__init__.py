"""The `trtllm-sidecar` command. A subcommand is a module with a `main(argv) -> int`."""

import argparse
import importlib
import importlib.util
import os
import signal
import sys

from sidecar.common import ConfigError

# Each is imported on demand, so that serving never loads what only another command needs.
COMMANDS = {
    "up": "start the frontend, engines and sidecars on this host",
    "status": "show the workers of a fleet, and what is wrong with it",
    "cordon": "take a worker out of routing, and leave it running",
    "uncordon": "bring it back",
    "unblock": "serve a request again that was blocked for hurting engines",
    "check-model": "check a model's chat template, and find its parsers",
    "lm-eval": "run lm-eval against a frontend",
    "doctor": "check a live engine",
    "fake-engine": "a stand-in for trtllm-serve that needs no GPU",
}


def new_parser(command: str, usage: str, about: str | None, epilog: str) -> argparse.ArgumentParser:
    name = f"trtllm-sidecar {command}"
    return argparse.ArgumentParser(name, f"{name} {usage}", about, epilog, allow_abbrev=False)


def flags_of(parser: argparse.ArgumentParser) -> list[str]:
    return [flag for action in parser._actions for flag in action.option_strings]


def exit_on_sigterm() -> None:
    """By an exception, so that temporary folders and child processes are cleaned up."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def _lm_eval(argv: list[str]) -> int:
    """lm-eval's own command, which then also knows the model `dynamo`."""
    if not importlib.util.find_spec("lm_eval"):
        raise ConfigError("lm-eval is missing; install the sidecar with its extra `eval`")
    importlib.import_module("sidecar.evaluation")
    sys.argv = ["lm-eval", *argv]
    importlib.import_module("lm_eval.__main__").cli_evaluate()
    return 0


def run(command: str, argv: list[str]) -> int:
    try:
        if command == "lm-eval":
            return _lm_eval(argv)
        if command == "uncordon":
            return int(importlib.import_module("sidecar.cli.cordon").main(argv, command))
        return int(importlib.import_module(f"sidecar.cli.{command.replace('-', '_')}").main(argv))
    except ConfigError as error:
        for problem in error.problems:
            print(f"trtllm-sidecar: {problem}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def main() -> None:
    # These libraries write straight to stderr, past DYN_LOG and its JSON lines.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    argv = sys.argv[1:]
    command = argv.pop(0) if argv and argv[0] in ("serve", *COMMANDS) else "serve"
    sys.exit(run(command, argv))
