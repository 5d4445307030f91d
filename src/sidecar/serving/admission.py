"""Refuses new work that the sidecar has no room for, with a 529, so that open work goes on."""

from sidecar.common import descriptors
from sidecar.translate.errors import ErrorKind, RequestError
from sidecar.translate.request import Expectation

# An entry takes about 200 bytes at its peak. A request that is alone may have more.
MAX_PROMPT_LOGPROBS = 3_000_000
# Past this many clients that have stopped reading, the longest stalled are cut off.
MAX_STALLED_CLIENTS = 64
# Only the TCP response plane lets us do that.
_REFUSE_AT_STALLED_CLIENTS = 4 * MAX_STALLED_CLIENTS
# Dynamo itself admits 10,000 requests at once.
_AMPLE_DESCRIPTORS = 16384


class Admission:
    """It runs on the event loop."""

    def __init__(self) -> None:
        self.stalled_clients = 0
        self._has_few_descriptors = descriptors.limit() < _AMPLE_DESCRIPTORS
        self._prompt_logprobs: dict[object, int] = {}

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


def _overload(cause: str) -> RequestError:
    return RequestError(ErrorKind.OVERLOADED, f"the sidecar has no room for the request: {cause}")
