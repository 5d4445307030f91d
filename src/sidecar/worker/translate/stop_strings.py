"""Finds stop strings in the text of one choice.

The engine is never sent them. It would match the prompt's tail too, and TensorRT-LLM 1.3 ends all
choices on one match while its executor runs on. The frontend cuts the text, but does not tell us
that one choice of several has ended. So we find the same match as it does.

With a tiktoken file and no tokenizer.json, we read the engine's text instead, and can miss a stop
that the frontend finds. The text is still right, but the answer lacks its usage details.
"""

from collections.abc import Sequence

from sidecar.worker.model.tokenizer import Detokenizer


class StopStrings:
    def __init__(self, stops: Sequence[str], min_tokens: int, decode: Detokenizer | None) -> None:
        self._stops = stops
        self._min_tokens = min_tokens
        self._decode = decode
        self._tail_length = max(map(len, stops)) - 1
        self._tail = ""

    def find(self, earlier: int, ids: Sequence[int], engine_text: str) -> tuple[str | None, int]:
        """The stop string that `ids` complete after `earlier` tokens, and how many that takes.
        The frontend looks for none in the first min_tokens."""
        if self._decode is None:
            # If those end inside this event we skip all of it: a false match would cut the answer.
            return self._match(engine_text) if earlier >= self._min_tokens else None, len(ids)
        for count, token in enumerate(ids, start=1):
            text = self._decode(token)
            if earlier + count > self._min_tokens and (stop := self._match(text)):
                return stop, count
        return None, len(ids)

    def _match(self, text: str) -> str | None:
        """The stop string that is complete first, once `text` is added to what came before."""
        text = self._tail + text
        self._tail = text[max(0, len(text) - self._tail_length) :]
        found = [stop for stop in self._stops if stop in text]
        return min(found, key=lambda stop: text.index(stop) + len(stop), default=None)
