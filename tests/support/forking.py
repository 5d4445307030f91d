"""Starts fake engines and xgrammar's judges as forks of one process that has made their imports.

xgrammar needs PyTorch and transformers, which take seconds to import. It is itself imported in the
fork, since each engine line has its own version. A variable that those libraries read at import,
such as HF_HOME, keeps the value that it has in the tests' process.
"""

import gc
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["sidecar.cli.fake_engine", "torch", "transformers.tokenization_utils_tokenizers", "pydantic"]
)
# multiprocessing reads a child's exit code from a pipe, which only one thread may do.
_reading = threading.Lock()


class Fork:
    """Runs `work(*arguments)`. It has the methods of `subprocess.Popen` that the tests use."""

    def __init__(self, work, arguments, variables, log_path):
        self._process = _FORKS.Process(
            target=_run, args=(work, arguments, variables, log_path), daemon=True
        )
        with _reading:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _reading:
            return self._process.exitcode

    def wait(self, timeout=None):
        if not multiprocessing.connection.wait([self._process.sentinel], timeout):
            raise subprocess.TimeoutExpired(self._process.name, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(work, arguments, variables, log_path):
    # A collection would otherwise walk, and so copy, all that was imported.
    gc.freeze()
    threading.Thread(target=_exit_with_the_tests, daemon=True).start()
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:0] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    os.chdir(os.path.dirname(log_path))
    with open(log_path, "ab") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    sys.exit(work(*arguments))


def _exit_with_the_tests():
    multiprocessing.parent_process().join()
    os._exit(1)
