"""`trtllm-sidecar cordon` and `uncordon`."""

import argparse
import re
import sys

from sidecar.cli import new_parser
from sidecar.cli.status import FLEET_EPILOG, add_fleet_flags, read_place
from sidecar.common import printable
from sidecar.tools.fleet import NoDiscovery, NotDone, send
from sidecar.worker.config.values import checked
from sidecar.worker.membership.report import Message

_ABOUT = {
    "cordon": "Take a worker out of routing. It finishes its open requests, and keeps its engine.",
    "uncordon": "Bring a cordoned worker back into routing.",
}


def _worker_ids(text: str) -> set[int]:
    """Dynamo's logs have the same id in decimal."""
    if not re.fullmatch(r"(0x)?[0-9a-f]{1,20}", text := text.strip().lower()):
        raise ValueError("use an id from the column WORKER of `trtllm-sidecar status`")
    return {int(text, 16), int(text, 10 if text.isdigit() else 16)}


def parser(command: str = "cordon") -> argparse.ArgumentParser:
    parser = new_parser(command, "[WORKER] [options]", _ABOUT[command], FLEET_EPILOG)
    about = "its id in `status`; without one, the sidecar beside this command"
    parser.add_argument(
        "worker", nargs="?", type=checked(_worker_ids), metavar="WORKER", help=about
    )
    if command == "cordon":
        parser.add_argument("--force", action="store_true", help="even the last worker of a role")
    add_fleet_flags(parser)
    return parser


def main(argv: list[str], command: str = "cordon") -> int:
    arguments = parser(command).parse_args(argv)
    message = Message(cordon=command == "cordon", force=getattr(arguments, "force", False))
    try:
        name, report = send(
            message, arguments.worker, read_place(arguments), arguments.timeout_secs
        )
    except (NotDone, NoDiscovery) as error:
        print(f"trtllm-sidecar: {error}", file=sys.stderr)
        return 1
    if message.cordon:
        print(f"worker {name} is cordoned; open requests: {report.open_requests}")
    else:
        print(f"worker {name} is {printable(report.state)}: {printable(report.reason, 1500)}")
    return 0
