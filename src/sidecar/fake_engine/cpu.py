"""Tokens from a real Hugging Face model, on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import tokenizers.decoders
import torch
import transformers

from sidecar.fake_engine.spec import Compiler, Matcher, Sample, Spec
from sidecar.openengine.v1 import generation_pb2 as pb


def _describe(logits: torch.Tensor, token: int, top_n: int | None) -> Sample:
    if top_n is None:
        return Sample(token)
    logprobs = torch.log_softmax(logits, dim=-1)
    best = torch.topk(logprobs, top_n)
    rank = int((logprobs > logprobs[token]).sum()) + 1
    candidates = list(zip(best.indices.tolist(), best.values.tolist(), strict=True))
    return Sample(token, float(logprobs[token]), rank, candidates)


def _penalize(logits: torch.Tensor, spec: Spec, generated: list[int]) -> None:
    sampling = spec.sampling
    if sampling.repetition_penalty not in (0, 1):
        seen = torch.tensor(sorted({*spec.prompt, *generated}))
        scores = logits[seen]
        penalty = sampling.repetition_penalty
        logits[seen] = torch.where(scores > 0, scores / penalty, scores * penalty)
    if generated and (sampling.frequency_penalty or sampling.presence_penalty):
        counts = torch.bincount(torch.tensor(generated), minlength=len(logits))
        logits -= counts * sampling.frequency_penalty + (counts > 0) * sampling.presence_penalty


def _pick(logits: torch.Tensor, sampling: pb.SamplingParams, random: torch.Generator) -> int:
    temperature = sampling.temperature if sampling.HasField("temperature") else 1.0
    scaled = (logits.double() - logits.max()) / temperature
    weights, tokens = torch.sort(torch.softmax(scaled, dim=-1), descending=True)
    if sampling.top_k:
        weights = weights[: sampling.top_k] / weights[: sampling.top_k].sum()
    keep = weights >= weights[0] * sampling.min_p
    if sampling.HasField("top_p"):
        keep &= weights.cumsum(0) - weights < sampling.top_p
    return int(tokens[torch.multinomial(weights * keep, 1, generator=random)])


class _CpuSampler:
    def __init__(self, model: Any, spec: Spec, index: int, eos_id: int) -> None:
        self._model = model
        self._spec = spec
        self._eos_id = eos_id
        self._cache: Any = None
        self._fed = 0
        self._matcher: Matcher | None = None
        self._random = torch.Generator()
        if spec.sampling.HasField("seed"):
            self._random.manual_seed((spec.sampling.seed + index) % 2**63)
        else:
            self._random.seed()

    @torch.inference_mode()
    def draw(self, generated: list[int]) -> Sample:
        spec = self._spec
        unseen = (spec.prompt + generated)[self._fed :]
        result = self._model(torch.tensor([unseen]), past_key_values=self._cache, logits_to_keep=1)
        self._cache = result.past_key_values
        self._fed = self._fed + len(unseen)
        raw = result.logits[0, -1]
        logits = raw.clone()
        _penalize(logits, spec, generated)
        if len(generated) < spec.min_tokens:
            logits[self._eos_id] = -torch.inf
        if spec.grammar:
            self._matcher = self._matcher or Matcher(spec.grammar)
            self._matcher.mask(logits, generated)
        token = int(logits.argmax()) if spec.greedy else _pick(logits, spec.sampling, self._random)
        return _describe(raw, token, spec.output_top_n)


class CpuSource:
    blocking = True

    def __init__(self, model: str) -> None:
        library: Any = transformers
        library.logging.disable_progress_bar()
        self._tokenizer = library.AutoTokenizer.from_pretrained(model)
        self._model = library.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self._sound_weights: dict[torch.Tensor, torch.Tensor] = {}
        self.vocab_size: int = self._model.config.vocab_size
        self.eos_id: int = self._tokenizer.eos_token_id
        listed = self._model.generation_config.eos_token_id
        ids = listed if isinstance(listed, list) else [listed]
        self.further_eos_ids: frozenset[int] = frozenset(ids) - {self.eos_id, None}
        self.compiler = Compiler(
            lambda info: info.from_huggingface(self._tokenizer, vocab_size=self.vocab_size)
        )

    def zero_layer(self, number: int | None) -> None:
        layers = self._model.model.layers
        if number is not None and number not in range(len(layers)):
            raise ValueError(f"the model's layers are 0 to {len(layers) - 1}")
        while self._sound_weights:
            weights, sound = self._sound_weights.popitem()
            weights.data = sound
        for weights in () if number is None else layers[number].parameters():
            self._sound_weights[weights] = weights.data
            weights.data = torch.zeros_like(weights)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids)))

    def detokenizer(self) -> Callable[[int], str]:
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self._tokenizer.backend_tokenizer, token) or ""

    def sampler(self, spec: Spec, index: int) -> _CpuSampler:
        return _CpuSampler(self._model, spec, index, self.eos_id)

    @torch.inference_mode()
    def score_prompt(self, spec: Spec) -> list[Sample]:
        rows = self._model(torch.tensor([spec.prompt]), use_cache=False).logits[0]
        pairs = zip(rows[:-1], spec.prompt[1:], strict=True)
        return [_describe(row, token, spec.prompt_top_n) for row, token in pairs]
