"""All that knows gRPC. This file has a Generate call, as both transports offer it."""

from collections.abc import Sequence
from typing import Protocol

from sidecar.common import REPLY_SECS

MAX_MESSAGE_BYTES = 64 << 20
MAX_METADATA_BYTES = 1 << 20
# The engine ends a connection that pings more often than every 10 s, unless it sent data between.
PING_INTERVAL_SECS = 12
PING_TIMEOUT_SECS = REPLY_SECS
GENERATE_PATH = "/openengine.v1.Inference/Generate"
# In place of a status, from a connection to its pool: the server says that it never saw the call,
# since it is closing the connection, or since it has no room for another stream.
UNPROCESSED = "UNPROCESSED"
REFUSED = "REFUSED"

Metadata = Sequence[tuple[str, str]]


class Listener(Protocol):
    """Both methods are called on the event loop, must not raise, and may cancel the call."""

    def on_messages(self, payloads: list[bytes]) -> None:
        """One message, or all that have arrived together."""

    def on_status(self, code: str, details: str) -> None:
        """The call is over. `code` is the name of a gRPC status, such as OK."""


class Call(Protocol):
    def pause(self) -> None:
        """Stop reading this call, so that the engine feels the backpressure."""

    def resume(self) -> None: ...

    def cancel(self) -> None:
        """End the call if it is open. The listener hears nothing more."""
