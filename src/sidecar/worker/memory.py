"""One budget for all of the sidecar's memory that grows with its load."""

# The idle process with a large vocabulary, and the caches of a fixed size.
BASE_MIB = 200
# The rest is for small requests, so that large ones never keep them out.
_SHARE_OF_LARGE_WORK = 0.75


class MemoryBudget:
    """Each owner keeps its share up to date, and has its own rule for when there is no room."""

    def __init__(self, limit_mib: int = 1024) -> None:
        self.total = (limit_mib - BASE_MIB) << 20
        self.for_large_work = int(self.total * _SHARE_OF_LARGE_WORK)
        # In bytes, by what takes them.
        self.shares: dict[str, int] = {}

    @property
    def used(self) -> int:
        return sum(self.shares.values())

    def largest_share(self) -> str:
        name = max(self.shares, key=self.shares.__getitem__)
        return f"{name} take {self.shares[name] >> 20} MiB"
