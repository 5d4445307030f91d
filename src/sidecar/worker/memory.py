"""One budget for all of the sidecar's memory that grows with its load."""

# The idle process with a large vocabulary, and the caches of a fixed size.
BASE_MIB = 200
# The rest is for small requests, so that large ones never keep them out.
_SHARE_OF_LARGE_WORK = 0.75
# A full KV cache stays full, so our list of its blocks must never leave requests less than this.
_LEAST_SHARE_OF_WORK = 0.25


class MemoryBudget:
    """Each owner keeps its share up to date, and has its own rule for when there is no room."""

    def __init__(self, limit_mib: int = 1024) -> None:
        self._limit_mib = limit_mib
        # In bytes, by what takes them.
        self.shares: dict[str, int] = {}
        self.set_aside(0)

    def set_aside(self, ranks_bytes: int) -> None:
        """For the ranks and their cached blocks, which no refusal would free."""
        above_base = (self._limit_mib - BASE_MIB) << 20
        self.total = max(above_base - ranks_bytes, int(above_base * _LEAST_SHARE_OF_WORK))
        self.for_large_work = int(self.total * _SHARE_OF_LARGE_WORK)
        self.warnings: list[str] = []
        if self.total + ranks_bytes > above_base:
            needed_gib = ((BASE_MIB << 20) + 2 * ranks_bytes >> 30) + 1
            self.warnings.append(
                f"the engine's ranks and cached blocks can take the sidecar past its limit of "
                f"{self._limit_mib} MiB; raise --memory-limit-mib to {needed_gib * 1024}, or on "
                "Kubernetes the container's memory limit"
            )

    @property
    def used(self) -> int:
        return sum(self.shares.values())

    def largest_share(self) -> str:
        name = max(self.shares, key=self.shares.__getitem__)
        return f"{name} take {self.shares[name] >> 20} MiB"
