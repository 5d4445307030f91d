"""What Linux says about a process."""

import os
import re
import time
from pathlib import Path


def memory_mb(pid, field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def thread_count(pid):
    return len(os.listdir(f"/proc/{pid}/task"))


def descriptor_count(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def cpu_seconds(pid):
    """Of all its threads, the ended ones too."""
    return time.clock_gettime((~pid << 3) | 2)


def reset_peak_memory(pid):
    """Returns the memory in use, from which the peak starts again."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return memory_mb(pid)
