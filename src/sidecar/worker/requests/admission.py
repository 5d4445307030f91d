"""Refuses new work that the sidecar has no room for, with a 529, so that open work goes on."""

from sidecar.common import descriptors
from sidecar.worker.translate.errors import ErrorKind, RequestError
from sidecar.worker.translate.plan import Expectation, Plan

# An entry takes about 200 bytes at its peak. A request that is alone may have more.
MAX_PROMPT_LOGPROBS = 3_000_000
# Of the requests that wait for their first token, and so may have to be sent again.
MAX_PROMPT_BYTES = 1 << 30
# A smaller prompt is not counted, so large ones never keep it out.
_SMALL_PROMPT_BYTES = 32 << 10
_BYTES_PER_PARSED_TOKEN = 40
# Past this many clients that have stopped reading, the longest stalled are cut off.
MAX_STALLED_CLIENTS = 64
# Only the TCP response plane lets us do that.
_REFUSE_AT_STALLED_CLIENTS = 4 * MAX_STALLED_CLIENTS
# Dynamo itself admits 10,000 requests at once.
_AMPLE_DESCRIPTORS = 16384


class Admission:
    def __init__(self) -> None:
        self.stalled_clients = 0
        self._has_few_descriptors = descriptors.limit() < _AMPLE_DESCRIPTORS
        self._prompt_logprobs: dict[object, int] = {}
        self._prompts: dict[object, int] = {}
        self._prompt_bytes = 0

    def admit(self, holder: object, expected: Expectation) -> None:
        """Call `release` when the answer has gone out, or has failed."""
        if self._has_few_descriptors and descriptors.are_running_low():
            raise _overload("its file descriptors are nearly used up; raise its hard limit")
        if self.stalled_clients > _REFUSE_AT_STALLED_CLIENTS:
            raise _overload(f"{self.stalled_clients} of its clients have stopped reading")
        if entries := expected.prompt_logprob_entries:
            self.release(holder)
            held = sum(self._prompt_logprobs.values())
            if held and held + entries > MAX_PROMPT_LOGPROBS:
                raise _overload(f"other requests hold {held} prompt logprobs; send fewer at once")
            # So that one long answer, or its slow client, does not keep small requests out.
            self._prompt_logprobs[holder] = min(entries, MAX_PROMPT_LOGPROBS * 3 // 4)

    def release(self, holder: object) -> None:
        self._prompt_logprobs.pop(holder, None)

    def admit_prompt(self, plan: Plan) -> None:
        held = self._prompt_bytes
        if held and (size := _prompt_bytes(plan)) and held + size > MAX_PROMPT_BYTES:
            raise _overload(
                f"requests that wait for their first token hold {held >> 20} MiB; send fewer "
                "large ones at once, or add workers"
            )

    @property
    def has_room_for_release(self) -> bool:
        """A request that was refused for want of room must still free its blocks."""
        return self._prompt_bytes <= MAX_PROMPT_BYTES * 5 // 4

    def hold_prompt(self, holder: object, plan: Plan) -> bool:
        """Whether it counts. Then call `drop_prompt` at its first token or its end."""
        if size := _prompt_bytes(plan):
            self._prompts[holder] = size
            self._prompt_bytes += size
        return bool(size)

    def drop_prompt(self, holder: object) -> None:
        self._prompt_bytes -= self._prompts.pop(holder, 0)


def _prompt_bytes(plan: Plan) -> int:
    expected = plan.expectation
    size = len(plan.payload)
    # These keep Dynamo's request too, for a release or for an attempt without their constraint.
    if expected.prefill or expected.guidance.is_optional:
        size += size + _BYTES_PER_PARSED_TOKEN * expected.prompt_tokens
    return size if size > _SMALL_PROMPT_BYTES else 0


def _overload(cause: str) -> RequestError:
    return RequestError(ErrorKind.OVERLOADED, f"the sidecar has no room for the request: {cause}")
