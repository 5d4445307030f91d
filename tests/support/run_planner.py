"""`python -m dynamo.planner`, with a stand-in for aisimulate, which only NVIDIA's own index has."""

import json
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

# aisimulate's forerunner, with its regression over forward passes. `make test-all` installs it.
FORERUNNER = Path(sys.prefix, "aiconfigurator")
# It would open two fixed ports, decide only every 5 and 180 s, and forecast with large packages.
_FOR_TESTS = {
    "live_dashboard_port": 0,
    "control_api_port": 0,
    "load_adjustment_interval_seconds": 1,
    "throughput_adjustment_interval_seconds": 10,
    "load_predictor": "constant",
}


@dataclass
class _Config:
    model: str
    system: str
    backend: str
    worker_type: str
    estimation_mode: str
    tp: int = 1
    pp: int = 1

    @staticmethod
    def from_legacy_engine_config(_engine, _worker_type, options):
        return SimpleNamespace(estimator_config=options)


def _regression(config):
    sys.path.append(str(FORERUNNER))
    from aiconfigurator_core.sdk import RustForwardPassPerfModel

    return RustForwardPassPerfModel.from_regression(config["estimator_config"])


def stand_in_for_missing_packages():
    unused = ("aisimulate_core", "filterpy", "filterpy.kalman", "pmdarima", "prophet")
    sys.modules |= {name: MagicMock() for name in unused}
    sys.modules["aisimulate_core.sdk"] = SimpleNamespace(
        ForwardPassPerfModelConfig=_Config,
        RustForwardPassPerfModel=SimpleNamespace(best_available=_regression),
    )


if __name__ == "__main__":
    stand_in_for_missing_packages()
    sys.argv[-1] = json.dumps(json.loads(sys.argv[-1]) | _FOR_TESTS)
    runpy.run_module("dynamo.planner", run_name="__main__")
