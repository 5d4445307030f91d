import zmq
from zmq.asyncio import Context

from sidecar.worker.kv_events import sockets as module
from sidecar.worker.kv_events.sockets import Backlog, Inbox
from tests.support.waiting import eventually


async def test_the_largest_inbox_pays_for_an_overflow_and_keeps_its_first_and_last(monkeypatch):
    monkeypatch.setattr(module, "MAX_BYTES", 100_000)
    backlog = Backlog()
    context = Context()
    senders, inboxes = [], []
    for name in ("quiet", "busy"):
        senders.append(context.socket(zmq.PUSH))
        senders[-1].bind(f"inproc://{name}")
        receiver = context.socket(zmq.PULL)
        receiver.connect(f"inproc://{name}")
        inboxes.append(Inbox(backlog, receiver))
    counts = 5, 500
    for sender, count in zip(senders, counts, strict=True):
        for number in range(count):
            await sender.send_multipart([b"%d" % number, bytes(2000)])
    await senders[1].send_multipart([b"-1", bytes(2000)])
    await eventually(lambda: inboxes[1].size and inboxes[1]._messages[-1][0] == b"-1")
    assert 50_000 <= backlog.size <= 100_000
    quiet, busy = ([int(number) for number, _ in iter(inbox.take, None)] for inbox in inboxes)
    assert (quiet, busy[:5], busy[-1]) == ([0, 1, 2, 3, 4], [0, 1, 2, 3, 4], -1)
    assert backlog.size == 0
    for inbox in inboxes:
        inbox.close()
    context.destroy(0)
