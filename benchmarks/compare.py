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

import uvloop

from benchmarks import outside_client, report
from benchmarks.workloads import ON_FREE_ENGINE, WORKLOADS, Bench, warm_up
from tests.support.ports import free_port
from tests.support.releases import install_release
from tests.support.stack import OURS, RUST, Stack
from tests.support.waiting import wait_until

CONTESTANTS = {
    "ours": (OURS, {}),
    "rust": (RUST, {}),
    # Its cheapest count. Two connections measure about the same.
    "rust, 1 connection": (RUST, {"grpc_connections": 1}),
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


def run_once(stack, frontend, engine, name, work, core):
    """A new sidecar each time, so that none inherits memory. `engine` may be a mere address."""
    scripted = None if isinstance(engine, str) else engine
    program, options = CONTESTANTS[name]
    if core is not None:
        program = ("taskset", "--cpu-list", str(core), *program)
    variables = {"DYN_SYSTEM_PORT": str(free_port())}
    # The Rust sidecar leaves its card behind for a while. Ours would yield to it, for a minute.
    wait_until(lambda: not stack.cards(), "the last sidecar's card to go", 60)
    sidecar = stack.sidecar(engine, program, variables, **options)
    try:
        frontend.wait_ready()
        return work(
            Bench(frontend, scripted, sidecar.popen.pid, random.Random(len(stack.processes)))
        )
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
        [sys.executable, "-m", "benchmarks.free_engine", port],
        PYTHONPATH=os.getcwd(),
    )
    frontend = stack.frontend({"DYN_TOKEN_IDS_AS_BYTES": str(int(not arguments.listed_ids))})
    samples = defaultdict(lambda: defaultdict(list))

    def warm(workload):
        async def both(bench):
            await warm_up(bench)
            return await workload(bench)

        return lambda bench: uvloop.run(both(bench))

    def note(name, work, *, free=False):
        behind = f"127.0.0.1:{port}" if free else engine
        for figure, value in run_once(stack, frontend, behind, name, work, core).items():
            samples[figure][name].append(value)

    # A machine's speed drifts, so the runs that are compared follow each other closely.
    for number, workload in product(range(arguments.rounds), arguments.workloads):
        print(f"round {number + 1} of {arguments.rounds}: {workload}", file=sys.stderr, flush=True)
        for name in arguments.contestants[:: -1 if number % 2 else 1]:
            note(name, warm(WORKLOADS[workload]), free=workload in ON_FREE_ENGINE)
    for name in ("ours", "rust", "rust", "ours", "ours", "rust") if arguments.aiperf else ():
        print(f"aiperf: {name}", file=sys.stderr, flush=True)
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
    parser.add_argument(
        "--aiperf", metavar="PROGRAM", help="also run this aiperf three times on each"
    )
    parser.add_argument("--output", type=Path, default=Path("build/bench"), metavar="FOLDER")
    arguments = parser.parse_args()
    if "ours" not in arguments.contestants or "rust" not in arguments.contestants:
        parser.error("--contestants must include ours and rust")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        samples = measure(stack, arguments)
    rows = report.rows_of(samples)
    print(report.table(rows))
    arguments.output.mkdir(parents=True, exist_ok=True)
    results = {"machine": report.machine(), "rows": rows, "samples": samples}
    (arguments.output / "results.json").write_text(json.dumps(results, indent=1))
    report.draw(rows, samples, arguments.output / "performance.svg")
    print(f"\n{report.machine()}. The JSON and the chart are in {arguments.output}.")
    return any(row["met"] is False for row in rows)


if __name__ == "__main__":
    sys.exit(main())
