"""What the commands share in reading their arguments."""

import argparse
import sys
from collections.abc import Iterable


def flags_of(parser: argparse.ArgumentParser) -> list[str]:
    return [flag for action in parser._actions for flag in action.option_strings]


def refuse(problems: Iterable[str]) -> int:
    for problem in problems:
        print(f"trtllm-sidecar: {problem}", file=sys.stderr)
    return 2
