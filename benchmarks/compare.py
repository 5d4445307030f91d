"""Our sidecar and the Rust one in turn, behind one real frontend and one scripted engine."""

import argparse
import json
import os
import random
import resource
import sys
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import median

import uvloop

from benchmarks import outside_client, report
from benchmarks.workloads import ON_FREE_ENGINE, WITH_FLOOR, WORKLOADS, Bench, warm_up
from sidecar.dynamo_io.offers import TESTED_VERSIONS
from tests.support.ports import free_port
from tests.support.releases import install_release
from tests.support.stack import OURS, PYTHON, RUST, Stack, http
from tests.support.waiting import wait_until

# `make bench` installs the newest Rust sidecar that it can.
RIVAL = Path(sys.prefix, f"dynamo-{TESTED_VERSIONS[-1]}")
CONTESTANTS = {
    "ours": (OURS, {}),
    "rust": (("env", f"PYTHONPATH={RIVAL}", *RUST), {}),
    "floor": (
        ("env", f"PYTHONPATH={os.getcwd()}", PYTHON, "-m", "benchmarks.idle_worker"),
        {},
    ),
    "rust 1.6.1": (RUST, {}),
    "ours, grpcio": (OURS, {"grpc_transport": "grpcio"}),
    # It is installed when it is asked for.
    "last release": (None, {}),
}
ENGINE = {
    "max_seq_len": 131072,
    "chunked_prefill": True,
    "max_batch_size": 4096,
    "load_metrics": True,
}


def run_once(stack, frontend, engine, name, work, core, rivals_ceiling):
    """A new sidecar each time, so that none inherits memory. `engine` may be a mere address."""
    scripted = None if isinstance(engine, str) else engine
    program, options = CONTESTANTS[name]
    if core is not None:
        program = ("taskset", "--cpu-list", str(core), *program)
    variables = {"DYN_SYSTEM_PORT": str(free_port())}
    # A sidecar may leave its entries behind for a while. Ours would yield to them, for a minute.
    for path in (stack.folder / "discovery").glob("v1/*/*"):
        path.unlink(missing_ok=True)
    wait_until(lambda: "toy" not in http.get(f"{frontend.url}/v1/models").text, "the model to go")
    flags = {"grpc_retry_interval_secs": 1, "dyn_tool_call_parser": "hermes", **options}
    sidecar = stack.sidecar(engine, program, variables, **flags)
    try:
        frontend.wait_ready()
        rng = random.Random(len(stack.processes))
        return work(Bench(frontend, scripted, sidecar.popen.pid, rng, rivals_ceiling))
    finally:
        sidecar.signal()
        sidecar.exit_code()
        if scripted:
            scripted.post("reset")


def measure(stack, arguments):
    cores = os.sched_getaffinity(0)
    core = max(cores) if arguments.own_core else None
    os.sched_setaffinity(0, cores - {core})
    engine = stack.engine(**ENGINE, stream_interval=arguments.stream_interval).wait_ready()
    if "last release" in arguments.contestants:
        CONTESTANTS["last release"] = install_release(stack.folder), {}
    port = free_port()
    stack.run(
        "free-engine",
        [sys.executable, "-m", "benchmarks.free_engine", port, stack.model],
        PYTHONPATH=os.getcwd(),
    )
    frontend = stack.frontend({"DYN_TOKEN_IDS_AS_BYTES": str(int(not arguments.listed_ids))})
    frontend.wait_listening()
    samples = defaultdict(lambda: defaultdict(list))

    def warm(workload):
        async def both(bench):
            await warm_up(bench)
            return await workload(bench)

        return lambda bench: uvloop.run(both(bench))

    def note(name, work, *, free=False):
        behind = f"127.0.0.1:{port}" if free else engine
        ceiling = median(samples.get("ceiling_1", {}).get("rust") or [0])
        for figure, value in run_once(stack, frontend, behind, name, work, core, ceiling).items():
            samples[figure][name].append(value)

    # A machine's speed drifts, so the runs that are compared follow each other closely.
    for number, workload in product(range(arguments.rounds), arguments.workloads):
        print(f"round {number + 1} of {arguments.rounds}: {workload}", file=sys.stderr, flush=True)
        for name in arguments.contestants[:: -1 if number % 2 else 1]:
            if name != "floor" or workload in WITH_FLOOR:
                note(name, warm(WORKLOADS[workload]), free=workload in ON_FREE_ENGINE)
    for number in range(arguments.rounds if arguments.aiperf else 0):
        print(f"round {number + 1} of {arguments.rounds}: aiperf", file=sys.stderr, flush=True)
        for name in ("ours", "rust")[:: -1 if number % 2 else 1]:
            note(name, lambda bench: outside_client.run(arguments.aiperf, bench, stack))
    os.sched_setaffinity(0, cores)
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--contestants", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS)[:3]
    )
    parser.add_argument("--stream-interval", type=int, default=1, help="the engine's setting")
    parser.add_argument("--listed-ids", action="store_true", help="turn packed token ids off")
    parser.add_argument("--own-core", action="store_true", help="keep one core for the sidecar")
    parser.add_argument("--aiperf", metavar="PROGRAM", help="also run this aiperf in each round")
    parser.add_argument("--output", type=Path, default=Path("build/bench"), metavar="FOLDER")
    arguments = parser.parse_args()
    if "ours" not in arguments.contestants or "rust" not in arguments.contestants:
        parser.error("--contestants must include ours and rust")
    if "loaded" in arguments.workloads and "ceiling" not in arguments.workloads:
        parser.error("the workload loaded needs ceiling before it")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        samples = measure(stack, arguments)
    rows = report.rows_of(samples)
    print(report.table(rows))
    arguments.output.mkdir(parents=True, exist_ok=True)
    results = {"machine": report.machine(), "rows": rows}
    (arguments.output / "results.json").write_text(json.dumps(results, indent=1))
    report.draw(rows, arguments.output / "performance.svg")
    print(f"\n{report.machine()}. The JSON and the chart are in {arguments.output}.")
    return any(row["met"] is False for row in rows)


if __name__ == "__main__":
    sys.exit(main())
