"""The fields of Dynamo's request that the sidecar does not read, and why that does no harm."""

import logging
from collections.abc import Iterator
from typing import Any

import msgspec

from sidecar.text import printable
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


def _field_names(part: Any, prefix: str = "") -> Iterator[str]:
    for key, value in part.items():
        if value is not None:
            yield f"{prefix}{key}"
            if isinstance(value, dict) and (inner := f"{prefix}{key}.") in _PARTS:
                yield from _field_names(value, inner)


class UnknownFields:
    """Logs each field that a later Dynamo has added, once."""

    def __init__(self) -> None:
        self._seen = {*READ, *IGNORED}
        self._reports_left = MAX_REPORTED

    def report(self, raw: object) -> None:
        for name in _field_names(raw) if isinstance(raw, dict) else ():
            if name not in self._seen and self._reports_left:
                self._seen.add(name)
                self._reports_left -= 1
                logger.warning(
                    "requests have the field '%s', which this version does not know and ignores; "
                    "if clients rely on it, upgrade the sidecar",
                    printable(name, 80),
                )
