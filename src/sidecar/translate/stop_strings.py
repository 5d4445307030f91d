"""Finds stop strings in the text of one choice.

The engine is never sent them. It would match the prompt's tail too, and TensorRT-LLM 1.3 ends all
choices on one match while its executor runs on. The frontend cuts the text, but does not tell us
that one choice of several has ended. So we find the same match in the engine's own text.
"""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._tail_length = max(map(len, stops)) - 1
        self._tail = ""

    def match(self, text: str) -> str | None:
        """The stop string that is complete first, once `text` is added to what came before."""
        text = self._tail + text
        self._tail = text[max(0, len(text) - self._tail_length) :]
        found = [stop for stop in self._stops if stop in text]
        return min(found, key=lambda stop: text.index(stop) + len(stop), default=None)
