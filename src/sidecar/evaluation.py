"""The model `dynamo` for lm-eval, which scores text through `prompt_logprobs`.

lm-eval's own model for completions scores through `echo`, which Dynamo's frontend lacks.
"""

from typing import Any

from lm_eval.api.registry import register_model
from lm_eval.models.openai_completions import LocalCompletionsAPI


@register_model("dynamo")
class DynamoCompletions(LocalCompletionsAPI):  # type: ignore[misc]
    def __init__(self, base_url: str = "http://127.0.0.1:8000", **options: Any) -> None:
        root = base_url.rstrip("/").removesuffix("/completions").removesuffix("/v1")
        # The frontend has room for only one prompt's logprobs in a reply.
        if str(options.pop("batch_size", None) or 1) != "1":
            raise ValueError("send one prompt at a time; for speed, set num_concurrent instead")
        options.setdefault("tokenizer_backend", "huggingface")
        super().__init__(base_url=f"{root}/v1/completions", **options)

    def _create_payload(self, messages: Any, generate: bool = False, **options: Any) -> Any:
        payload = super()._create_payload(messages, generate=generate, **options)
        if not generate:
            del payload["echo"], payload["logprobs"]
            payload |= {"prompt_logprobs": 1, "nvext": {"extra_fields": ["prompt_logprobs"]}}
        return payload

    @staticmethod
    def parse_logprobs(
        outputs: Any, tokens: list[list[int]], ctxlens: list[int], **_: Any
    ) -> list[tuple[float, bool]]:
        """Each continuation's logprob, and whether greedy decoding would have written it."""
        scores = []
        replies = outputs if isinstance(outputs, list) else [outputs]
        for reply, ids, start in zip(replies, tokens, ctxlens, strict=True):
            places = reply["nvext"]["prompt_logprobs"][start:]
            own = [place[str(id)]["logprob"] for place, id in zip(places, ids[start:], strict=True)]
            best = [max(entry["logprob"] for entry in place.values()) for place in places]
            scores.append((sum(own), own == best))
        return scores
