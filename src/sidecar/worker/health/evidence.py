"""Whether failures speak against one worker, or are what its peers have too. It has no I/O."""

from collections.abc import Iterable
from math import comb

from sidecar.worker.membership.report import Tally

LEAST_FAILURES = 5
_LEAST_SHARE = 0.02
_LEAST_FACTOR = 3
# Low, since each worker looks again after each of its failures.
_MOST_CHANCE = 1e-5


def stands_out(own: Tally, peers: Iterable[Tally]) -> bool:
    """Against the better half of the peers, since some of them may be sick too."""
    busy = sorted((peer for peer in peers if peer.total), key=lambda peer: peer.share)
    better = busy[: (len(busy) + 1) // 2]
    theirs = Tally(sum(peer.failed for peer in better), sum(peer.served for peer in better))
    if own.failed < LEAST_FAILURES or own.share < max(_LEAST_SHARE, _LEAST_FACTOR * theirs.share):
        return False
    # Fisher's exact test: how often so many of all the failures would fall to us by chance.
    failures = own.failed + theirs.failed
    counts = range(own.failed, failures + 1)
    ways = sum(comb(own.total, ours) * comb(theirs.total, failures - ours) for ours in counts)
    return ways / comb(own.total + theirs.total, failures) < _MOST_CHANCE
