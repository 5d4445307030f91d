"""A plan as a shell script, for --dry-run."""

import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from sidecar.launch.commands import StackPlan

# Stands for the folder that the script makes. No argument can hold a NUL.
FOLDER = Path("\0")


def _word(text: str) -> str:
    return '"$STATE"'.join(part and shlex.quote(part) for part in text.split(str(FOLDER))) or "''"


def _words(texts: Iterable[str]) -> str:
    return " ".join(map(_word, texts))


def script_lines(plan: StackPlan) -> Iterator[str]:
    yield "#!/usr/bin/env bash"
    yield from (f"unset {name}" for name in plan.unset_variables())
    yield "STATE=$(mktemp -d)"
    yield """trap 'kill $(jobs -p); wait; rm -r "$STATE"' EXIT"""
    for path, text in plan.files().items():
        yield f"\nprintf %s {shlex.quote(text)} > {_word(str(path))}"
    yield from map(_words, plan.preparations())
    for command in plan.commands():
        variables = " ".join(f"{name}={_word(value)}" for name, value in command.variables.items())
        yield f"\n# {command.name}"
        yield " \\\n  ".join(filter(None, (variables, _words(command.arguments)))) + " &"
    yield "\nwait -n"
