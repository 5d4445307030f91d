"""The fields of Dynamo's request that the sidecar does not read, and why that does no harm."""

import logging

import msgspec

from sidecar.common.text import printable
from sidecar.translate import dynamo_request

logger = logging.getLogger(__name__)

MAX_REPORTED = 64
_ROUTER = "the router has applied it"
_FRONTEND = "the frontend applies it to the answer"
_TRACING = "it is for tracing"
_OTHER_ENGINES = "it is for other engines"

IGNORED = {
    "model": "a worker has one model",
    "mdc_sum": "model cards are compared at registration",
    "annotations": _FRONTEND,
    "router": _ROUTER,
    "router_config_override": _ROUTER,
    "mm_routing_info": _ROUTER,
    "image_cache_scope": "it is for a worker that fetches images itself",
    "kv_hint": "it is advice, and OpenEngine cannot carry it",
    "bootstrap_info": _OTHER_ENGINES,
    "migration_link": _TRACING,
    "request_timestamp_ms": _TRACING,
    "output_options.formatted_prompt": _FRONTEND,
    "output_options.return_tokens_as_token_ids": _FRONTEND,
    "routing.allowed_worker_ids": _ROUTER,
    "routing.backend_instance_id": _ROUTER,
    "routing.decode_worker_id": _ROUTER,
    "routing.expected_output_tokens": _ROUTER,
    "routing.prefill_worker_id": _ROUTER,
    "routing.priority_jump": _ROUTER,
    "routing.routing_constraints": _ROUTER,
    "routing.strict_priority": _ROUTER,
    "agent_context.agent_headers": _TRACING,
    "agent_context.input_trigger": _TRACING,
    "agent_context.session_final": _ROUTER,
    "extra_args.formatted_prompt": "the engine gets token ids",
    "extra_args.mm_hashes": _ROUTER,
    "extra_args.mm_hashes_by_modality": _ROUTER,
    "extra_args.reasoning_ended": "the prompt's own end says the same",
}
# Each part of the request, by the prefix of its fields.
_PARTS: dict[str, type[msgspec.Struct]] = {
    "": dynamo_request.DynamoRequest,
    "sampling_options.": dynamo_request.Sampling,
    "sampling_options.guided_decoding.": dynamo_request.Guided,
    "stop_conditions.": dynamo_request.Stopping,
    "output_options.": dynamo_request.Output,
    "routing.": dynamo_request.Routing,
    "agent_context.": dynamo_request.AgentContext,
    "extra_args.": dynamo_request.ExtraArgs,
    "prefill_result.": dynamo_request.PrefillResult,
}
READ = frozenset(
    prefix + name for prefix, part in _PARTS.items() for name in part.__struct_encode_fields__
)


class UnknownFields:
    """Logs each field that a later Dynamo has added, once."""

    def __init__(self) -> None:
        # For each part: its fields that we know, and those of them that are parts themselves.
        self._seen = {part: _fields_of(part, {*READ, *IGNORED}) for part in _PARTS}
        self._inner = {
            part: _fields_of(part, {name[:-1] for name in _PARTS if name}) for part in _PARTS
        }
        self._reports_left = MAX_REPORTED

    def report(self, raw: object, part: str = "") -> None:
        if not isinstance(raw, dict) or not self._reports_left:
            return
        if not (seen := self._seen[part]).issuperset(raw):
            new = [key for key, value in raw.items() if key not in seen and value is not None]
            for key in new[: self._reports_left]:
                seen.add(key)
                self._reports_left -= 1
                logger.warning(
                    "requests have the field '%s', which this version does not know and ignores; "
                    "if clients rely on it, upgrade the sidecar",
                    printable(f"{part}{key}", 80),
                )
        for key in self._inner[part]:
            if inner := raw.get(key):
                self.report(inner, f"{part}{key}.")


def _fields_of(part: str, names: set[str]) -> set[str]:
    return {name.removeprefix(part) for name in names if name.rpartition(".")[0] == part[:-1]}
