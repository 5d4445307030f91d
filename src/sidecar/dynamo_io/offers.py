"""What the installed runtime offers. It is imported late, so that most flags are read without."""

import os
from functools import cache
from importlib.metadata import version

from sidecar.common import SidecarError

TESTED_VERSIONS = ("1.6.1", "1.7.0.dev20261026")
# Each mode's name in flags, and in Dynamo's RouterMode.
ROUTER_MODES = {
    "round-robin": "RoundRobin",
    "random": "Random",
    "power-of-two": "PowerOfTwoChoices",
    "least-loaded": "LeastLoaded",
    "device-aware-weighted": "DeviceAwareWeighted",
    "direct": "Direct",
    "kv": "KV",
}
_GATE_LIMITS = (
    "DYN_BACKEND_ADMISSION_ENGINE_REQUEST_LIMIT",
    "DYN_BACKEND_ADMISSION_ENGINE_REQUEST_WAITING_LIMIT",
)


@cache
def runtime_version() -> str:
    return version("ai-dynamo-runtime")


def version_warning() -> SidecarError | None:
    if runtime_version() in TESTED_VERSIONS:
        return None
    return SidecarError(
        f"this sidecar was not tested with ai-dynamo-runtime {runtime_version()}",
        f"if anything is amiss, upgrade the sidecar, or install {TESTED_VERSIONS[0]}",
    )


def router_modes() -> list[str]:
    from dynamo.llm import RouterMode

    return [mode for mode, name in ROUTER_MODES.items() if hasattr(RouterMode, name)]


def parser_names(*, for_tools: bool) -> list[str]:
    from dynamo._core import get_reasoning_parser_names, get_tool_parser_names

    return sorted(get_tool_parser_names() if for_tools else get_reasoning_parser_names())


def has_admission_gate() -> bool:
    """Workaround, for 1.7: no call tells of the gate, but the error of its refusals is there.

    A nightly always has the gate on, and a release only when a variable gives it a limit.
    """
    from dynamo.llm import exceptions

    is_on = ".dev" in runtime_version() or any(map(os.environ.get, _GATE_LIMITS))
    return is_on and hasattr(exceptions, "WorkerOverloaded")
