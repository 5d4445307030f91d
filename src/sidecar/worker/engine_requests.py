"""The request ids that are in use in the engine, and the Abort calls that free them."""

import asyncio
import logging
import re
import secrets

from sidecar.openengine.control import Control, ControlError

logger = logging.getLogger(__name__)

_ABORT_TIMEOUT_SECS = 5
_USABLE_ID = re.compile(r"[\x21-\x7e]{1,256}")


class EngineRequests:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._ids: set[str] = set()
        self._aborts: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._ids)

    def reserve(self, wanted: str) -> str:
        """`wanted`, unless it is taken: a client or a migration can repeat an id, and an Abort
        for one request must never reach another."""
        if not _USABLE_ID.fullmatch(wanted):
            wanted = secrets.token_hex(16)
        elif wanted in self._ids:
            wanted = f"{wanted}-{secrets.token_hex(4)}"
        self._ids.add(wanted)
        return wanted

    def free(self, request_id: str, *, abort: bool) -> None:
        if abort:
            task = asyncio.create_task(self._abort(request_id))
            self._aborts.add(task)
            task.add_done_callback(self._aborts.discard)
        else:
            self._ids.discard(request_id)

    async def finish_aborts(self) -> None:
        await asyncio.gather(*self._aborts)

    async def _abort(self, request_id: str) -> None:
        try:
            await self._control.abort(request_id, _ABORT_TIMEOUT_SECS)
        except ControlError as error:
            # The call is cancelled already; Abort only covers a cancellation that got lost.
            logger.debug("request %s: %s", request_id, error)
        finally:
            self._ids.discard(request_id)
