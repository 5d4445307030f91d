"""What the commands share in reading their arguments."""

import argparse
import sys
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def checked(read: Callable[[str], T]) -> Callable[[str], T]:
    """A reader for argparse, which would otherwise hide the remedy."""

    def read_for_argparse(text: str) -> T:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return read_for_argparse


def flags_of(parser: argparse.ArgumentParser) -> list[str]:
    return [flag for action in parser._actions for flag in action.option_strings]


def refuse(problems: Iterable[str]) -> int:
    for problem in problems:
        print(f"trtllm-sidecar: {problem}", file=sys.stderr)
    return 2
