"""Deterministic tokens, and a model folder without weights whose tokenizer spells them.

Each token depends only on its place and the token before it, so a request that migrates to another
engine continues exactly. As a real model does, it goes on with a prompt that repeats itself.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from sidecar.fake_engine.spec import Compiler, Sample, Spec

SPECIAL_WORDS = ("<unk>", "<s>", "</s>", "<eot>")
_FIXED_WORDS = (*SPECIAL_WORDS, "system", "user", "assistant", "tool", "developer", ":")
FIRST_PLAIN_ID = len(_FIXED_WORDS)
EOS_ID = 2
FURTHER_EOS_ID = 3
_REPEATED_TOKENS = 8

_CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} : "
    "{% if m.content is string %}{{ m.content }} {% elif m.content %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<unk>' }} {% endfor %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}assistant :{% endif %}"
)


def word(token: int) -> str:
    return _FIXED_WORDS[token] if token < FIRST_PLAIN_ID else f"w{token}"


def write_toy_model(folder: Path | str, vocab_size: int = 1024) -> Path:
    """Write a tokenizer in which id N, from 10 up, is the word `wN`. Returns the folder."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    ids = {"bos_token_id": 1, "eos_token_id": [EOS_ID, FURTHER_EOS_ID]}
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": token, "content": content, "special": True, **flags}
                for token, content in enumerate(SPECIAL_WORDS)
            ],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {
                "type": "WordLevel",
                "unk_token": "<unk>",
                "vocab": {word(token): token for token in range(vocab_size)},
            },
        },
        "tokenizer_config.json": {
            "bos_token": "<s>",
            "eos_token": "</s>",
            "unk_token": "<unk>",
            "chat_template": _CHAT_TEMPLATE,
        },
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "max_position_embeddings": 131072,
            "vocab_size": vocab_size,
            **ids,
        },
        "generation_config.json": ids,
    }
    path = Path(folder)
    path.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (path / name).write_text(json.dumps(content))
    return path


def _follower(previous: int, position: int, index: int, vocab_size: int) -> int:
    plain = vocab_size - FIRST_PLAIN_ID
    return FIRST_PLAIN_ID + (previous * 31 + position * 17 + index * 101) % plain


def _period(prompt: Sequence[int]) -> int:
    """How far back the prompt's last tokens have stood before, or 0. They must all differ."""
    tail = list(prompt[-_REPEATED_TOKENS:])
    if len(set(tail)) < _REPEATED_TOKENS:
        return 0
    last = len(prompt) - _REPEATED_TOKENS
    start = prompt.index(tail[0])
    return last - start if list(prompt[start : start + _REPEATED_TOKENS]) == tail else 0


def scripted_tokens(
    prompt: Sequence[int], count: int, index: int = 0, vocab_size: int = 1024
) -> list[int]:
    """The first `count` tokens that the scripted source gives choice `index` of `prompt`."""
    if period := _period(prompt):
        return [prompt[place % period - period] for place in range(count)]
    tokens = [prompt[-1]]
    for position in range(len(prompt), len(prompt) + count):
        tokens.append(_follower(tokens[-1], position, index, vocab_size))
    return tokens[1:]


def scripted_sample(token: int, top_n: int | None, vocab_size: int) -> Sample:
    if top_n is None:
        return Sample(token)
    # Sixteenths survive the frontend's 32-bit floats exactly.
    logprob = -(token % 16 + 1) / 16
    candidates = [((token + rank) % vocab_size, logprob - rank) for rank in range(top_n)]
    return Sample(token, logprob, 1, candidates)


class _ScriptedSampler:
    def __init__(self, spec: Spec, index: int, vocab_size: int) -> None:
        self._spec = spec
        self._index = index
        self._vocab_size = vocab_size
        self._period = _period(spec.prompt)

    def draw(self, generated: list[int]) -> Sample:
        prompt = self._spec.prompt
        position = len(prompt) + len(generated)
        if period := self._period:
            token = prompt[len(generated) % period - period]
        else:
            token = _follower((generated or prompt)[-1], position, self._index, self._vocab_size)
        return scripted_sample(token, self._spec.output_top_n, self._vocab_size)


class ScriptedSource:
    blocking = False
    eos_id = EOS_ID
    further_eos_ids = frozenset({FURTHER_EOS_ID})

    def __init__(self, vocab_size: int) -> None:
        if vocab_size <= FIRST_PLAIN_ID:
            raise ValueError(f"vocab_size must be above {FIRST_PLAIN_ID}")
        self.vocab_size = vocab_size
        self._ids = {word(token): token for token in range(vocab_size)}
        self.compiler = Compiler(lambda info: info(list(self._ids), stop_token_ids=[self.eos_id]))

    def encode(self, text: str) -> list[int]:
        return [self._ids.get(word, 0) for word in text.split()]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(f" {word(token)}" for token in ids)

    def detokenizer(self) -> Callable[[int], str]:
        separator = ""

        def add(token: int) -> str:
            nonlocal separator
            if token < len(SPECIAL_WORDS):
                return ""
            text = separator + word(token)
            separator = " "
            return text

        return add

    def sampler(self, spec: Spec, index: int) -> _ScriptedSampler:
        return _ScriptedSampler(spec, index, self.vocab_size)

    def zero_layer(self, number: int | None) -> None:
        if number is not None:
            raise ValueError("only the cpu source has layers")

    def score_prompt(self, spec: Spec) -> list[Sample]:
        return [scripted_sample(t, spec.prompt_top_n, self.vocab_size) for t in spec.prompt[1:]]
