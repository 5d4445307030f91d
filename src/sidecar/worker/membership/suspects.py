"""What the fleet knows of requests that may have hurt an engine, and how its sidecars share that.

A request is known by a fingerprint: a hash of its prompt, options and salt, under the key of the
sidecar that first suspected it. Keys travel only between sidecars. So the start of a fingerprint,
which `status` and the logs show, cannot confirm a guess at the prompt.
"""

import asyncio
import hmac
import logging
import random
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import msgspec

from sidecar.common import POLL_SECS
from sidecar.common.tasks import spawn
from sidecar.dynamo_io.errors import DynamoError
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.worker.membership.report import Block, Message, Suspect, Suspicions, ask_sidecar

logger = logging.getLogger(__name__)

# Outlasts a restart in place, which all sidecars make together when they lose etcd.
BLOCKS_VARIABLE = "_TRTLLM_SIDECAR_BLOCKS"
# So many requests cannot all be at fault, so a further one is not blocked.
MAX_BLOCKS = 16
MAX_SUSPECTS = 8192
SUSPECT_SECS = 600
# Failed requests wait this long for the peers to hear of them.
_TELL_SECS = 1
_ASKED_ON_JOINING = 8
# The frontend's retries of one request are over by then.
_RETRIES_SECS = 60
# A block, or its end, beats whatever other sidecars have noted of that request meanwhile.
_VERDICT_STEP = 1000


class Suspects:
    """Owns the table on the event loop. Of two entries for one request, the later version holds."""

    def __init__(self, sidecars: Endpoint, peers: Endpoint, kept: dict[str, str]) -> None:
        # Of the requests that are suspected or blocked now. Without any, none needs a fingerprint.
        self.keys: set[str] = set()
        self.blocks: list[Suspect] = []
        # Sidecars with the same one share their tables. It is empty until we know our card.
        self._fleet = ""
        self._sidecars = sidecars
        self._peers = peers
        self._kept = kept
        self._own_key = secrets.token_hex(16)
        self._entries: dict[str, Suspect] = {}
        self._news: set[str] = set()
        # Sidecars of other fleets or releases, and those of ours that have missed some news.
        self._strangers: set[int] = set()
        self._behind: set[int] = set()
        self._telling: asyncio.Future[None] | None = None
        self._merge(msgspec.json.decode(kept.get(BLOCKS_VARIABLE, "[]"), type=list[Suspect]))

    def get(self, fingerprint: str) -> Suspect | None:
        """None also for a request that has been cleared."""
        suspect = self._entries.get(fingerprint)
        return suspect if suspect and suspect.strikes else None

    def match(self, digest: bytes) -> Suspect | None:
        found = filter(None, (self.get(_fingerprint(key, digest)) for key in self.keys))
        return max(found, key=lambda suspect: (suspect.is_blocked, suspect.strikes), default=None)

    def new(self, digest: bytes, fingerprint: str) -> Suspect:
        """A migrated request has other tokens, so it keeps the `fingerprint` that it had."""
        own = _fingerprint(self._own_key, digest)
        known = self._entries.get(fingerprint) or self._entries.get(own)
        return known or Suspect(self._own_key, own)

    def note(self, changed: Iterable[Suspect]) -> None:
        """Call `tell` if the peers must know at once."""
        for suspect in changed:
            known = self._entries.get(suspect.fingerprint, suspect)
            is_verdict = suspect.is_blocked or known.is_blocked
            version = known.version + (_VERDICT_STEP if is_verdict else 1)
            self._entries[suspect.fingerprint] = replace(suspect, version=version)
            self._news.add(suspect.fingerprint)
        self._tidy()

    def clear(self, fingerprints: Iterable[str]) -> None:
        known = filter(None, map(self.get, fingerprints))
        self.note([replace(suspect, strikes=0, is_blocked=False) for suspect in known])

    def was_passed(self, request_id: str) -> bool:
        return _passed_key(request_id) in self._entries

    async def tell_of_passing(self, request_id: str) -> None:
        """For a prefill, whose retry the frontend gives no note. It keeps its id, though."""
        self.note([Suspect("", _passed_key(request_id), until=time.monotonic() + _RETRIES_SECS)])
        await self.tell()

    def unblock(self, block_id: str | None) -> bool:
        if found := [block.fingerprint for block in self.blocks if block.block_id == block_id]:
            self.clear(found)
        return bool(found)

    def shown_blocks(self) -> list[Block]:
        now = time.monotonic()
        return [Block(suspect.block_id, round(suspect.until - now)) for suspect in self.blocks]

    def hear(self, theirs: Suspicions) -> Suspicions:
        """Gives the reply."""
        if theirs.fleet != self._fleet:
            return self._to_send(())
        self._merge(suspect.shifted(time.monotonic()) for suspect in theirs.suspects)
        if theirs.wants_all:
            return self._to_send(self._entries)
        outdated = (s for s in theirs.suspects if self._outdates(s))
        return self._to_send(suspect.fingerprint for suspect in outdated)

    def _outdates(self, theirs: Suspect) -> bool:
        return self._entries.get(theirs.fingerprint, theirs).precedence > theirs.precedence

    async def catch_up(self, model_name: str) -> None:
        """Before this worker takes requests, since it may have missed news while it was away."""
        self._fleet = f"{self._peers.path.partition('.')[0]}/{model_name}"
        await self._sidecars.watch()
        listed = set(self._peers.instances)
        others = sorted(self._others(), key=lambda other: (other not in listed, random.random()))
        asking = replace(self._to_send(s.fingerprint for s in self.blocks), wants_all=True)
        await asyncio.gather(*(self._exchange(o, asking) for o in others[:_ASKED_ON_JOINING]))

    async def tell(self) -> None:
        """Returns when the peers have all that was noted before the call."""
        if self._telling and not self._telling.done():
            await asyncio.shield(self._telling)
        if self._telling is None or self._telling.done():
            self._telling = spawn(self._tell())
        await asyncio.shield(self._telling)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECS / 2)
            if self._entries:
                self._tidy()
            if self._fleet and (self._news or self._behind):
                await self.tell()

    async def _tell(self) -> None:
        news = self._to_send(self._news)
        self._news.clear()
        behind = self._behind if self._entries else set()
        self._behind = set()
        whole = self._to_send(self._entries) if behind else news
        others = [other for other in self._others() if news.suspects or other in behind]
        await asyncio.gather(*(self._exchange(o, whole if o in behind else news) for o in others))

    def _others(self) -> list[int]:
        listed = set(self._sidecars.instances)
        self._strangers &= listed
        return list(listed - self._strangers - {self._sidecars.worker_id})

    async def _exchange(self, other: int, ours: Suspicions) -> None:
        with suppress(DynamoError):
            message = Message(suspicions=ours)
            _, extras = await ask_sidecar(self._sidecars, other, message, _TELL_SECS)
            if extras.suspicions and extras.suspicions.fleet in (self._fleet, ""):
                self.hear(extras.suspicions)
            else:
                self._strangers.add(other)
            return
        self._behind.add(other)

    def _to_send(self, fingerprints: Iterable[str]) -> Suspicions:
        known = filter(None, map(self._entries.get, fingerprints))
        return Suspicions(self._fleet, [suspect.shifted(-time.monotonic()) for suspect in known])

    def _merge(self, heard: Iterable[Suspect]) -> None:
        for suspect in heard:
            known = self._entries.get(suspect.fingerprint)
            if not known or suspect.precedence > known.precedence:
                self._entries[suspect.fingerprint] = suspect
        self._tidy()

    def _tidy(self) -> None:
        now = time.monotonic()
        lasting = [suspect for suspect in self._entries.values() if suspect.until > now]
        if len(lasting) > MAX_SUSPECTS:
            lasting.sort(key=lambda suspect: (suspect.is_blocked, suspect.strikes, suspect.until))
        self._entries = {suspect.fingerprint: suspect for suspect in lasting[-MAX_SUSPECTS:]}
        self.keys = {suspect.key for suspect in self._entries.values() if suspect.strikes}
        blocks = [suspect for suspect in self._entries.values() if suspect.is_blocked]
        if blocks != self.blocks:
            self.blocks = blocks
            self._kept[BLOCKS_VARIABLE] = msgspec.json.encode(blocks).decode()


def _passed_key(request_id: str) -> str:
    return f"passed {request_id[:256]}"


def _fingerprint(key: str, digest: bytes) -> str:
    return hmac.digest(key.encode(), digest, "sha256")[:16].hex()
