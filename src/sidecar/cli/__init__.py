"""The `trtllm-sidecar` command. Each subcommand is a module with a `main(argv) -> int`."""

import importlib
import sys

# Imported on demand, so that serving never loads what only another command needs.
_COMMANDS = {"serve": "serve", "fake-engine": "fake_engine"}


def main() -> None:
    argv = sys.argv[1:]
    command = argv.pop(0) if argv and argv[0] in _COMMANDS else "serve"
    sys.exit(importlib.import_module(f"sidecar.cli.{_COMMANDS[command]}").main(argv))
