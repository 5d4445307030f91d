"""`python -m dynamo.planner`, less the packages that only its SLA mode calls."""

import json
import runpy
import sys
from unittest.mock import MagicMock

# aisimulate is only on NVIDIA's own index. The others are large, and forecast traffic.
UNUSED = ("aisimulate_core", "aisimulate_core.sdk", "filterpy", "filterpy.kalman", "pmdarima")
sys.modules |= {name: MagicMock() for name in (*UNUSED, "prophet")}

if __name__ == "__main__":
    # It would open two fixed ports, and decide only every 5 s.
    quiet = {"live_dashboard_port": 0, "control_api_port": 0, "load_adjustment_interval_seconds": 1}
    sys.argv[-1] = json.dumps(json.loads(sys.argv[-1]) | quiet)
    runpy.run_module("dynamo.planner", run_name="__main__")
