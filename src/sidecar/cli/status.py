"""Show who is serving, and why a worker gets no traffic. Exits with 1 on a finding."""

import argparse
import json
import os
import signal
import sys
import time

from sidecar.cli import exit_on_sigterm, new_parser
from sidecar.tools.fleet import NoDiscovery, find_request, where
from sidecar.tools.fleet.findings import find_problems
from sidecar.tools.fleet.output import as_json, as_text, request_lines
from sidecar.tools.fleet.survey import take_survey
from sidecar.worker.config import flag_of, read_settings, settings_of, values
from sidecar.worker.config.settings import Place
from sidecar.worker.config.values import checked

_SHARED = {name: setting for name, setting in settings_of(Place).items() if setting.has_flag}
FLEET_EPILOG = "Dynamo's variables apply, such as ETCD_ENDPOINTS and DYN_FILE_KV."
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_REFRESH_SECS = 2


def _frontend_url(text: str) -> str:
    """Also as users have it for an OpenAI client."""
    url = (text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1")
    values.http_url(url.replace("https://", "http://", 1))
    return url


def parser() -> argparse.ArgumentParser:
    parser = new_parser("status", "[options]", __doc__, FLEET_EPILOG)
    add = parser.add_argument
    frontend = "also check that this frontend lists each model"
    add("--frontend-url", type=checked(_frontend_url), metavar="URL", help=frontend)
    add("--request", metavar="ID", help="show where this open or slow request has spent its time")
    add("--watch", action="store_true", help="refresh until Ctrl-C")
    add("--json", action="store_true", help="print one line of JSON in place of the table")
    add_fleet_flags(parser)
    return parser


def add_fleet_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    seconds = checked(values.positive_seconds)
    add("--timeout-secs", type=seconds, default=20, metavar="N", help="longest wait (20)")
    for name, setting in _SHARED.items():
        about = "only this one, with any suffix" if name == "namespace" else setting.about
        add(flag_of(name), metavar="VALUE", help=f"{about} ({setting.variable})")


def read_place(arguments: argparse.Namespace) -> Place:
    flags = {flag_of(name): getattr(arguments, name) for name in _SHARED}
    return read_settings(Place, flags, os.environ)


def _show_request(place: Place, arguments: argparse.Namespace) -> int:
    try:
        found = find_request(arguments.request, place, arguments.timeout_secs)
    except NoDiscovery as error:
        print(f"trtllm-sidecar: cannot read {where(place)}: {error}", file=sys.stderr)
        return 1
    lines = [line for shown in found for line in request_lines(shown)]
    unknown = (
        f"No worker in {where(place)} has that request open, or has kept it as a slow one.\n"
        "Use the id of a chat or a completion, or the last request_id in the frontend's log line."
    )
    print(json.dumps({"requests": found}) if arguments.json else "\n".join(lines) or unknown)
    return int(not found)


def _show(place: Place, arguments: argparse.Namespace) -> int:
    if arguments.request:
        return _show_request(place, arguments)
    survey = take_survey(place, arguments.frontend_url, arguments.timeout_secs)
    findings = list(find_problems(survey))
    if arguments.json:
        print(as_json(survey, findings), flush=True)
    else:
        start = (_CLEAR_SCREEN if sys.stdout.isatty() else "\n") if arguments.watch else ""
        print(start + as_text(survey, findings, place.discovery_backend), flush=True)
    return int(bool(findings))


def main(argv: list[str]) -> int:
    arguments = parser().parse_args(argv)
    # This then ends the survey's process too.
    exit_on_sigterm()
    try:
        place = read_place(arguments)
        while arguments.watch:
            _show(place, arguments)
            time.sleep(_REFRESH_SECS)
        return _show(place, arguments)
    except BrokenPipeError:
        # Python would otherwise try to write the rest at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
