"""Where a model's thinking stands at the end of a prompt, as the frontend's parser sees it.

A reasoning parser splits an answer into `reasoning_content` and `content`. No parser runs on a
completion.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import takewhile

from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.model.readers import HarmonyReader, Reader, ThoughtReader, with_texts
from sidecar.worker.model.reasoning_parsers import PARSERS, Parser, Runs
from sidecar.worker.model.tokenizer import Vocabulary
from sidecar.worker.translate.dynamo_request import DynamoRequest, is_chat, known_as_chat
from sidecar.worker.translate.plan import Plan
from sidecar.worker.translate.stream import PER_TOKEN_KEYS, Chunk

# Enough for a marker that is spelled one byte a token.
_TAIL_TOKENS = 32


class Block(Enum):
    """What the model may do about a thinking block, before its constrained answer."""

    NONE = auto()
    MAY_OPEN = auto()
    MUST_OPEN = auto()
    IS_OPEN = auto()


@dataclass(frozen=True)
class Thinking:
    parser: Parser
    block: Block
    # What must stand before an answer with no thinking, lest the frontend take it for thinking.
    missing_end: str | None = None
    # Whether the parser may take the answer's start for a thought, and whether it is sure to.
    is_read: bool = False
    awaits_end: bool = False


def read_thinking(
    parser: Parser, request: DynamoRequest, prompt: Sequence[int], settings: EngineSettings
) -> Thinking:
    switch = _switch(request, parser)
    runs = {
        Runs.ALWAYS: True,
        Runs.UNLESS_OFF: switch is not False,
        Runs.IF_ON: switch is True,
        Runs.WITH_EFFORT: switch is True,
    }[parser.runs]
    tail = settings.vocabulary.text(prompt[-_TAIL_TOKENS:]).rstrip()
    opened = tail.endswith(parser.start.rstrip())
    in_doubt = known_as_chat(request, settings) is None
    if not runs or not ((opened and in_doubt) or is_chat(request, prompt, settings)):
        return Thinking(parser, Block.NONE)
    awaits_end = parser.starts_inside or (opened and parser.reads_prompt)
    # With thinking off, some versions of a parser would put a thought into `content`.
    if tail.endswith(parser.end) or switch is False:
        block = Block.NONE
    elif opened:
        block = Block.IS_OPEN if awaits_end else Block.MUST_OPEN
    elif awaits_end:
        block = Block.MUST_OPEN
    else:
        # Without a sign, this may be a completion, whose text no parser cleans.
        block = Block.MAY_OPEN if switch or request.require_reasoning else Block.NONE
    # Versions also differ in where a parser starts. A whole empty block suits them all.
    missing_end = parser.end if opened and awaits_end else parser.start + parser.end
    is_read = not tail.endswith(parser.end)
    return Thinking(
        parser, block, missing_end if opened or awaits_end else None, is_read, awaits_end
    )


def thought_reader(
    parser: Parser, plan: Plan, request: DynamoRequest, settings: EngineSettings
) -> Callable[[], Reader] | None:
    """For a request with stop strings, which are meant for the answer."""
    prompt = plan.prompt
    thinking = read_thinking(parser, request, prompt, settings)
    if not (thinking.is_read and settings.vocabulary.decoder) or plan.missing_end:
        return None
    # A request that has migrated may be anywhere in its thought, or past it.
    added = settings.vocabulary.added
    last_marker = next((added[token].content for token in reversed(prompt) if token in added), "")
    if last_marker == parser.end:
        return None
    is_open = thinking.awaits_end or last_marker == parser.start
    return partial(ThoughtReader, parser, plan.detokenizer, plan.stop_ids, is_open=is_open)


def harmony_reader(plan: Plan, settings: EngineSettings) -> Callable[[], Reader]:
    markers = settings.harmony_markers
    ids = {text: token for token, text in markers.items()}
    # Some copies of the model do not list it as an end.
    if (call := ids["<|call|>"]) not in plan.stop_ids and not plan.ignore_eos:
        plan.message.stopping.conditions.add(stop_token_id=call)
        plan.stop_ids |= {call}
        plan.eos_ids |= {call}
    start = ids["<|start|>"]
    begun = list(takewhile(start.__ne__, reversed(plan.prompt)))[::-1]
    has_stops = bool(plan.stop_strings)
    return partial(HarmonyReader, settings.vocabulary, markers, begun, reads_thoughts=has_stops)


def _switch(request: DynamoRequest, parser: Parser) -> bool | None:
    """Whether the client or the model card has turned thinking on or off."""
    arguments = request.extra_args.reasoning_parser_kwargs
    given = (arguments and arguments.chat_template_kwargs) or {}
    if parser.runs is Runs.WITH_EFFORT:
        return given.get("reasoning_effort") not in (None, "none")
    switches = (given.get(key) for key in ("enable_thinking", "thinking"))
    return next((value for value in switches if isinstance(value, bool)), None)


def marker_start_finder(parser_name: str, vocabulary: Vocabulary) -> Callable[[int], bool] | None:
    """For markers of several tokens: tells whether a token ends with their first character."""
    parser = PARSERS.get(parser_name)
    if parser and vocabulary.decoder and parser.end not in vocabulary.added_texts:
        return partial(vocabulary.ends_with, parser.end[0])
    return None


class MarkerFilter:
    """Stands between one answer and its sink, and helps the frontend to find the markers."""

    def __init__(self, plan: Plan, put: Callable[[Chunk], int]) -> None:
        self._plan = plan
        self._put = put
        self._begun: set[int] = set()
        self._waiting: dict[int, Chunk] = {}
        self._readers = [plan.reader() for _ in range(plan.choices)] if plan.reader else []

    def put(self, chunk: Chunk) -> int:
        index = chunk["index"]
        if index not in self._begun and (end := self._plan.missing_end):
            self._begun.add(index)
            self._put({"token_ids": [], "text": end, "index": index})
        for key, earlier in self._waiting.pop(index, {}).items():
            chunk[key] = earlier + chunk.get(key, [])
        may_start = self._plan.may_start_marker
        if may_start and "finish_reason" not in chunk and may_start(chunk["token_ids"][-1]):
            self._waiting[index] = {k: [chunk[k].pop()] for k in PER_TOKEN_KEYS if k in chunk}
            if not chunk["token_ids"]:
                return 0
        reader = self._readers[index] if self._readers else None
        if not reader or ("finish_reason" not in chunk and reader.leaves(chunk["token_ids"])):
            return self._put(chunk)
        return max(map(self._put, with_texts(chunk, reader, self._plan.vocabulary)))
