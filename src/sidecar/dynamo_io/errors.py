"""Dynamo's failures as typed errors."""

import asyncio
import re
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from dynamo.llm.exceptions import DynamoException, InvalidArgument

from sidecar.common import REPLY_SECS, SidecarError, printable

T = TypeVar("T")


class DynamoError(SidecarError):
    """Dynamo, or a server behind it, has failed. The text is safe to log."""


class NoAnswer(DynamoError):
    pass


class NoSuchCard(DynamoError):
    pass


class NotRegistered(DynamoError):
    pass


class BadModelConfig(DynamoError):
    pass


class Refused(DynamoError):
    """A worker has found fault with a request."""


class Failed(DynamoError):
    """A worker has failed a request with an error that the frontend would not migrate."""


class Overloaded(DynamoError):
    pass


class LeaseLost(DynamoError):
    """Discovery has dropped all that this process registered. Only a new process gets a lease."""


# Workaround, to 1.7: Dynamo raises a plain Exception for all of these.
_BY_TEXT = {
    "^InvalidRequest:": Refused,
    r"^CapacityExhausted:|\(ResourceExhausted\)$": Overloaded,
    "^Internal:": Failed,
    r"config\.json": BadModelConfig,
    "Could not find key|bucket is not registered": NoSuchCard,
    # The last is from a new watch, once the runtime has shut itself down for want of a lease.
    "lease not found|filesystem error: No such file|cancelled before it was established": LeaseLost,
    "Unable to register service": NotRegistered,
    "timed out": NoAnswer,
}


@contextmanager
def typed_errors(*also: type[Exception]) -> Iterator[None]:
    """`also` are the built-in errors by which this call reports a failure. Any other is a bug."""
    try:
        yield
    except (asyncio.TimeoutError, TimeoutError):
        raise NoAnswer("it does not answer") from None
    except InvalidArgument as error:
        raise Refused(printable(error, 400)) from error
    except Exception as error:
        if type(error) is not Exception and not isinstance(error, (DynamoException, *also)):
            raise
        kinds = (kind for text, kind in _BY_TEXT.items() if re.search(text, str(error)))
        raise next(kinds, DynamoError)(printable(error, 400)) from error


async def bounded(call: Awaitable[T], timeout_secs: float = REPLY_SECS) -> T:
    with typed_errors():
        return await asyncio.wait_for(call, timeout_secs)
