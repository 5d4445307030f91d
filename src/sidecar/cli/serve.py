"""`trtllm-sidecar`: serve as a Dynamo worker."""

import gc
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

import uvloop

from sidecar.cli import COMMANDS
from sidecar.common import descriptors
from sidecar.worker.config import parse_config


def _restart(variables: dict[str, str], inherited: set[int]) -> NoReturn:
    """Dynamo's runtime cannot get a second lease. Becoming a new process needs no supervisor,
    and spares a pod the kubelet's back-off, during which the engine's probes would fail."""
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    # Not all of our libraries mark theirs to be closed here.
    for descriptor in descriptors.in_use() - inherited:
        with suppress(OSError):
            os.set_inheritable(descriptor, False)
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables)


def main(argv: list[str]) -> int:
    # The imports make no garbage, and looking for it would slow the start.
    gc.disable()
    inherited = descriptors.in_use()
    others = (f"  {command:12} {about}" for command, about in COMMANDS.items())
    epilog = "\n".join(["other commands, each with its own --help:", *others])
    config = parse_config(argv, os.environ, epilog=epilog)

    # Imported late, so that --help and a mistyped flag answer quickly.
    from sidecar.dynamo_io.logs import configure_logging
    from sidecar.worker.main import Sidecar
    from sidecar.worker.membership.registration import KEPT_VARIABLES

    configure_logging()
    if config.write_engine_args:
        from sidecar.worker.config.engine_defaults import write_engine_file

        config = write_engine_file(config, config.write_engine_args)
    descriptors.raise_limit()
    # A full collection would otherwise walk all that the imports made, and hold up every stream.
    gc.freeze()
    gc.enable()
    # Requests leave no cycles, and the default would look for some after every few requests.
    gc.set_threshold(20_000)
    variables = dict(os.environ)
    kept = {name: variables[name] for name in KEPT_VARIABLES if name in variables}
    code: int | None = 0
    with suppress(KeyboardInterrupt):
        code = uvloop.new_event_loop().run_until_complete(Sidecar(config, kept).run())
    if code is None:
        _restart(variables | kept, inherited)
    # A thread may be parked on a client that never reads, or in a download. Neither may delay us.
    os._exit(code)
