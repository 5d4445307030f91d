"""Starts engine calls, and knows every one that is not yet fully over."""

import asyncio
import logging
import re
import secrets

from sidecar.openengine.control import Control, ControlError
from sidecar.openengine.pool import Pool
from sidecar.translate.request import Plan
from sidecar.worker.exchange import Exchange

logger = logging.getLogger(__name__)

_ABORT_TIMEOUT_SECS = 5
_USABLE_ID = re.compile(r"[\x21-\x7e]{1,256}")


class Dispatcher:
    def __init__(self, pool: Pool, control: Control) -> None:
        self.exchanges: dict[str, Exchange] = {}
        self._pool, self._control = pool, control
        self._aborts: dict[str, asyncio.Task[None]] = {}

    @property
    def idle(self) -> bool:
        return not self.exchanges and not self._aborts

    def unused_id(self, wanted: str) -> str:
        """`wanted`, unless it is taken: a client or a migration can repeat an id, and an Abort
        for one request must never reach another."""
        if not _USABLE_ID.fullmatch(wanted):
            return secrets.token_hex(16)
        if wanted in self.exchanges or wanted in self._aborts:
            return f"{wanted}-{secrets.token_hex(4)}"
        return wanted

    def dispatch(self, exchange: Exchange, plan: Plan) -> None:
        request_id = plan.expectation.request_id
        exchange.start(self._pool, plan)
        self.exchanges[request_id] = exchange
        exchange.over.add_done_callback(lambda _: self._forget(request_id))

    async def finish_exchanges(self) -> None:
        while self.exchanges:
            await asyncio.wait([exchange.over for exchange in self.exchanges.values()])

    async def finish_aborts(self) -> None:
        await asyncio.gather(*self._aborts.values())

    def _forget(self, request_id: str) -> None:
        if self.exchanges.pop(request_id).needs_abort:
            self._aborts[request_id] = asyncio.create_task(self._abort(request_id))

    async def _abort(self, request_id: str) -> None:
        try:
            await self._control.abort(request_id, _ABORT_TIMEOUT_SECS)
        except ControlError as error:
            # The call is cancelled already; Abort only covers a cancellation that got lost.
            logger.debug("request %s: %s", request_id, error)
        finally:
            del self._aborts[request_id]
