"""Check a live engine, or a prefill and a decode engine. Exits with 1 on a failure."""

import argparse
import logging
import os

import uvloop

from sidecar.cli import flags_of, new_parser
from sidecar.tools import Finding, checks_as_json, has_failure, totals
from sidecar.tools.doctor import DoctorRun
from sidecar.worker.config import parse_config, values
from sidecar.worker.config.values import checked


def parser() -> argparse.ArgumentParser:
    epilog = "The sidecar's flags and variables apply, so that this sees what it would see."
    parser = new_parser(
        "doctor", "--grpc-endpoint HOST:PORT [options] [the sidecar's flags]", __doc__, epilog
    )
    add = parser.add_argument
    address = "HOST:PORT"
    decode = "a decode engine, which makes the first one the prefill"
    add("--decode-endpoint", type=checked(values.grpc_endpoint), metavar=address, help=decode)
    behaviours = "also check each behaviour that the sidecar relies on; use an idle engine"
    add("--conformance", action="store_true", help=behaviours)
    add("--json", action="store_true", help="print JSON in place of the table")
    seconds = checked(values.positive_seconds)
    add("--timeout-secs", type=seconds, default=60, metavar="N", help="longest single check (60)")
    return parser


def _show(row: Finding) -> None:
    print(*row.table_lines(), sep="\n", flush=True)


def main(argv: list[str]) -> int:
    arguments, others = parser().parse_known_args(argv)
    # The engine says which model it has, so none need be named.
    config = parse_config(others, os.environ, flags_of(parser()), unneeded={"model_path": ""})
    # The rows say all that the serving path would log.
    logging.disable(logging.WARNING)
    on_row = (lambda _: None) if arguments.json else _show
    doctor_run = DoctorRun(arguments.timeout_secs, arguments.conformance, on_row)
    uvloop.run(doctor_run.run(config, arguments.decode_endpoint))
    print(checks_as_json(doctor_run.rows) if arguments.json else f"\n{totals(doctor_run.rows)}")
    return int(has_failure(doctor_run.rows))
