"""Works out the parsers that `up` was given as auto, while the engines load."""

import json
import subprocess
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sidecar.common import printable
from sidecar.tools.up.commands import StackPlan
from sidecar.tools.up.processes import ProcessGroup, say
from sidecar.tools.up.readiness import POLL_SECS
from sidecar.worker.config.parser import flag_of


def with_parsers(plan: StackPlan, group: ProcessGroup) -> StackPlan:
    """Raises ChildProcessError if the check itself fails."""
    launch = plan.launch
    if not launch.parsers_to_find:
        return plan
    say("finding the model's parsers")
    report = _run_check(plan, group)
    for row in report["checks"]:
        if row["result"] != "pass":
            line = f"{row['check']}: {row['detail']}. Remedy: {row['remedy']}"
            say(f"warning: {printable(line, 2000)}")
    words = report["flags"]
    found = dict(zip(words[::2], words[1::2], strict=True))
    parsers: dict[str, Any] = {name: found.get(flag_of(name)) for name in launch.parsers_to_find}
    for name, parser in parsers.items():
        say(f"found {flag_of(name)} {parser}" if parser else f"serving without {flag_of(name)}")
    return replace(plan, launch=replace(launch, config=replace(launch.config, **parsers)))


def _run_check(plan: StackPlan, group: ProcessGroup) -> dict[str, Any]:
    # Ctrl-C then reaches only us.
    with subprocess.Popen(
        plan.model_check(), stdout=subprocess.PIPE, start_new_session=True
    ) as check:
        try:
            while True:
                group.check()
                with suppress(subprocess.TimeoutExpired):
                    return dict(json.loads(check.communicate(timeout=POLL_SECS)[0]))
        except ValueError:
            raise ChildProcessError("check-model has failed; its log is above") from None
        finally:
            check.terminate()
