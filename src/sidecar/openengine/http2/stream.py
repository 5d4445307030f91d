"""What the multiplexer knows of one request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

Headers = dict[bytes, bytes]

# What a stream that is not read may hold. The engine feels backpressure beyond it.
RECEIVE_WINDOW = 256 << 10


class Ending(Enum):
    COMPLETE = auto()
    RESET = auto()
    # The server says that it has not acted on the request, so it is safe to send again.
    UNPROCESSED = auto()
    CONNECTION_LOST = auto()


@dataclass(eq=False, slots=True)
class Stream:
    request_headers: Sequence[tuple[str, str]]
    unsent: bytes | memoryview
    # For the multiplexer's owner to call, when it is told that this stream has news.
    on_event: Callable[[], None]
    # 0 until the server's stream limit lets it open.
    id: int = 0
    send_window: int = 0
    receive_window: int = RECEIVE_WINDOW

    headers: Headers | None = None
    inbox: list[bytes] = field(default_factory=list)
    trailers: Headers | None = None
    ending: Ending | None = None
    reset_code: int = 0
    reason: str = ""
