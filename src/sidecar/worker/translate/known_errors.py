"""The engine's errors that its code alone misreports, known by their text.

TensorRT-LLM sends nearly all of them as INTERNAL. This table decides what the client is told,
and whether a decode worker may release the handoff.
"""

import re
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

# Every text is known by its start, in any case. The rest can be long, and can quote the client.
_MATCHED_CHARACTERS = 1000


class Culprit(Enum):
    # Another request would pass, even if another setting of the engine would help too.
    CLIENT = "client"
    # No request can pass until a setting changes.
    OPERATOR = "operator"
    ENGINE = "engine"
    # The same request would pass later.
    LOAD = "load"
    # The call has not reached the engine.
    NETWORK = "network"


@dataclass(frozen=True)
class KnownError:
    # In the text, * stands for anything.
    text: str
    culprit: Culprit
    # On a decode leg: whether the engine has left the prefill's session untouched.
    before_transfer: bool
    remedy: str = ""
    code: str = "INTERNAL"
    # It does not compile. The same text after a token is a fault of the engine.
    is_bad_constraint: bool = False

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(".*?".join(map(re.escape, self.text.split("*"))), re.IGNORECASE)


def _refusal(text: str, remedy: str, code: str = "INTERNAL") -> KnownError:
    return KnownError(text, Culprit.CLIENT, True, remedy, code)


def _misconfiguration(text: str, remedy: str, code: str = "INTERNAL") -> KnownError:
    return KnownError(text, Culprit.OPERATOR, True, remedy, code)


def _bad_constraint(
    text: str,
    remedy: str = "correct the constraint in response_format, tools or the guided option",
) -> KnownError:
    return KnownError(
        f"Guided decoding error: {text}", Culprit.CLIENT, False, remedy, is_bad_constraint=True
    )


def _misrouted(text: str) -> KnownError:
    remedy = "check --grpc-endpoint, and any proxy before the engine"
    return KnownError(text, Culprit.NETWORK, False, remedy, "UNIMPLEMENTED")


_NEEDS_1_4 = "this form of tool calls needs TensorRT-LLM 1.4; leave out tool_choice and strict"

# The first that fits applies. Guided decoding comes first, since its texts quote the client's.
KNOWN_ERRORS = (
    KnownError("Guided decoding error: */grammar_matcher.cc:", Culprit.ENGINE, False),
    KnownError(
        "Guided decoding error: *reached a grammar state with no valid token",
        Culprit.CLIENT,
        False,
        "use a constraint in response_format or the guided option that some answer can meet, "
        "with min_tokens if that is set",
    ),
    _bad_constraint("*Format type not recognized", _NEEDS_1_4),
    _bad_constraint('*style must be "json", "qwen_xml", "minimax_xml", or', _NEEDS_1_4),
    # xgrammar names the file of its own in which it gave up.
    _bad_constraint("*/cpp/"),
    _bad_constraint("*Invalid structural tag error"),
    _bad_constraint("*Invalid JSON error"),
    _bad_constraint("*Invalid repetition range"),
    _bad_constraint("*in lookahead assertion"),
    _bad_constraint("*Maximum recursion depth exceeded"),
    _bad_constraint("*Failed to build"),
    _bad_constraint('"type mismatch!'),
    _bad_constraint("LLGuidance matcher error"),
    KnownError("Guided decoding error", Culprit.ENGINE, False),
    _refusal("Token ID out of range", "use ids from the model's vocabulary in the prompt"),
    _refusal("maximum context length is", "shorten the prompt"),
    _refusal(
        "should not exceed max_num_tokens",
        "shorten the prompt, or turn on the engine's enable_chunked_prefill",
    ),
    _refusal("The prompt of * tokens needs", "shorten the prompt"),
    _refusal("KV cache blocks to complete the request", "lower max_tokens, or shorten the prompt"),
    _misconfiguration(
        "no_repeat_ngram_size*speculative decoding",
        "take it out of the model's generation_config.json",
    ),
    _refusal("min_length*speculative decoding", "leave out min_tokens"),
    _refusal("not supported with*speculative decoding", "leave out the option that it names"),
    _refusal("require*speculative decoding", "leave out the option that it names"),
    _refusal("min_p*one-model", "leave out min_p"),
    _refusal("returns only the sampled token's logprob", "leave out top_logprobs"),
    _refusal("logprobs are not supported with", "leave out logprobs"),
    _refusal("max_tokens*must be greater than 0", "raise max_tokens, or shorten the prompt"),
    _refusal(".value() > 0.f", "use a top_p and a repetition_penalty above 0"),
    _refusal("mInputTokenIds.empty()", "send a prompt"),
    _refusal("cacheSalt length", "shorten cache_salt"),
    _refusal("Multimodal item requires", "send smaller media"),
    _refusal("bytes of resident encoder output", "send smaller media"),
    _refusal("remote-tail replay does not support context logits", "leave out prompt_logprobs"),
    _refusal("remote-tail replay currently supports text prompts only", "leave out the media"),
    _refusal(
        "Greedy decoding in the LLM API does not allow multiple returns",
        "set n to 1, or sample with a temperature above 0",
        "INVALID_ARGUMENT",
    ),
    _refusal("media[*is temporarily unavailable", "check the media's URL", "FAILED_PRECONDITION"),
    KnownError(
        "message larger than max",
        Culprit.CLIENT,
        False,
        "send a smaller request, or ask for fewer logprobs",
        "RESOURCE_EXHAUSTED",
    ),
    KnownError("queue*full", Culprit.LOAD, True, "add workers if this lasts", "UNAVAILABLE"),
    _misrouted("status*404"),
    _misrouted("method not found"),
    _misrouted("unknown service"),
    _misconfiguration("is not equal to max_beam_width", "set the engine's max_beam_width to 1"),
    _misconfiguration("enable_pipelined_transfer", "turn that setting off in the engine"),
    _misconfiguration(
        "remote-tail replay requires block reuse to be disabled",
        "turn off the engine's kv_cache_config.enable_block_reuse",
    ),
    _misconfiguration(
        "kv_cache_transceiver is disabled", "set the engine's cache_transceiver_config.backend"
    ),
    _misconfiguration(
        "EndId (*) is not within acceptable range", "give the engine the model's own tokenizer"
    ),
    _misconfiguration(
        "tokenizer is required to reset end_id",
        "turn off the engine's skip_tokenizer_init",
        "INVALID_ARGUMENT",
    ),
    _misconfiguration(
        "Invalid internal subagent affinity authentication",
        "give the sidecar the engine's internal_request_auth_key",
        "INVALID_ARGUMENT",
    ),
)


def known_error(code: str, text: str, *, after_tokens: bool) -> KnownError | None:
    start = text[:_MATCHED_CHARACTERS]
    for known in KNOWN_ERRORS:
        applies = known.code == code and not (after_tokens and known.is_bad_constraint)
        if applies and known.pattern.search(start):
            return known
    return None
