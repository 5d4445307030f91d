"""The frontend's reasoning parsers, each of which splits an answer at two markers.

The table is what Dynamo's own parsers were seen to do, and a test holds it against each of them.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto


class Runs(Enum):
    ALWAYS = auto()
    UNLESS_OFF = auto()
    IF_ON = auto()
    WITH_EFFORT = auto()


@dataclass(frozen=True)
class Parser:
    start: str = "<think>"
    end: str = "</think>"
    runs: Runs = Runs.ALWAYS
    # Whether the parser takes text for thinking even if nothing has opened the block.
    starts_inside: bool = False
    # Whether the parser notices that the prompt has opened the block.
    reads_prompt: bool = True

    @property
    def end_looks_like_json(self) -> bool:
        """Where JSON is expected, the frontend passes on an answer that starts so as it is."""
        return self.end.startswith("[")


_PLAIN = Parser()
_INSIDE = Parser(runs=Runs.UNLESS_OFF, starts_inside=True)
_FAMILIES = {
    "basic glm45 glm47 kimi_k2 nemotron_deci qwen3 qwen3_coder": _PLAIN,
    "deepseek-v4 deepseek_v4 deepseekv4 deepseek_v41": Parser(runs=Runs.UNLESS_OFF),
    "deepseek_r1 deepseek_v3_2 kimi_k25 minimax_m2": _INSIDE,
    "nemotron3 nemotron_nano nemotron_v3": _INSIDE,
    "deepseek_v3 deepseek_v3_1": replace(_INSIDE, runs=Runs.IF_ON),
    "step3": replace(_INSIDE, runs=Runs.ALWAYS),
    "minimax-m3 minimax_m3": replace(_INSIDE, start="<mm:think>", end="</mm:think>"),
    "mistral": Parser("[THINK]", "[/THINK]", Runs.WITH_EFFORT, starts_inside=True),
    "kimi": Parser("◁think▷", "◁/think▷", reads_prompt=False),
    "gemma-4 gemma4": Parser("<|channel>thought\n", "<channel|>", Runs.IF_ON, reads_prompt=False),
}
PARSERS = {name: parser for names, parser in _FAMILIES.items() for name in names.split()}
# Of the other parsers, these put any answer without markers into `content`,
PASS_ALL = ("granite", "muse", "muse_glimmer")
# these put none there, and the rest only JSON.
PASS_NONE = ("inkling",)
