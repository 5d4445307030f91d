"""Serve a request again that was blocked for hurting engines."""

import argparse
import re
import sys

from sidecar.cli import new_parser
from sidecar.cli.status import FLEET_EPILOG, add_fleet_flags, read_place
from sidecar.tools.fleet import NoDiscovery, NotDone, unblock
from sidecar.worker.config.values import checked


def _block_id(text: str) -> str:
    if not re.fullmatch("[0-9a-f]{8}", text := text.strip().lower()):
        raise ValueError(
            "use the 8 characters that `trtllm-sidecar status` or the client's 400 has"
        )
    return text


def parser() -> argparse.ArgumentParser:
    parser = new_parser("unblock", "BLOCK [options]", __doc__, FLEET_EPILOG)
    parser.add_argument(
        "block", type=checked(_block_id), metavar="BLOCK", help="its id in `status`"
    )
    add_fleet_flags(parser)
    return parser


def main(argv: list[str]) -> int:
    arguments = parser().parse_args(argv)
    try:
        unblock(arguments.block, read_place(arguments), arguments.timeout_secs)
    except (NotDone, NoDiscovery) as error:
        print(f"trtllm-sidecar: {error}", file=sys.stderr)
        return 1
    print(f"the block {arguments.block} is lifted")
    return 0
