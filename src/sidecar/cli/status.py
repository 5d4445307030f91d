"""Show who is serving, and why a worker gets no traffic. Exits with 1 on a finding."""

import argparse
import os
import signal
import sys
import time

from sidecar.cli.arguments import checked, refuse
from sidecar.config import Config, ConfigError, parse_config, values
from sidecar.config.parser import SETTINGS, flag_of
from sidecar.fleet.findings import find_problems
from sidecar.fleet.output import as_json, as_text
from sidecar.fleet.survey import take_survey

_SHARED = (
    "discovery_backend",
    "namespace",
    "component",
    "endpoint",
    "request_plane",
    "response_plane",
    "event_plane",
)
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_REFRESH_SECS = 2


def _frontend_url(text: str) -> str:
    """Also as users have it for an OpenAI client."""
    url = (text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1")
    values.http_url(url.replace("https://", "http://", 1))
    return url


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trtllm-sidecar status",
        usage="%(prog)s [options]",
        description=__doc__,
        epilog="Dynamo's variables apply, such as ETCD_ENDPOINTS and DYN_FILE_KV.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    frontend = "also check that this frontend lists each model"
    add("--frontend-url", type=checked(_frontend_url), metavar="URL", help=frontend)
    add("--watch", action="store_true", help="refresh until Ctrl-C")
    add("--json", action="store_true", help="print one line of JSON in place of the table")
    seconds = checked(values.positive_seconds)
    add("--timeout-secs", type=seconds, default=20, metavar="N", help="longest wait (20)")
    for name in _SHARED:
        setting = SETTINGS[name]
        about = "only this one, with any suffix" if name == "namespace" else setting.about
        add(flag_of(name), metavar="VALUE", help=f"{about} ({setting.variable})")
    return parser


def _config(arguments: argparse.Namespace) -> Config:
    given = {flag_of(name): getattr(arguments, name) for name in _SHARED}
    flags = [f"{flag}={value}" for flag, value in given.items() if value is not None]
    wanted = {SETTINGS[name].variable for name in (*_SHARED, "namespace_suffix")}
    variables = {name: value for name, value in os.environ.items() if name in wanted}
    # These two are required, and unused here.
    return parse_config(["--grpc-endpoint=127.0.0.1:1", "--model-path=model", *flags], variables)


def _show(config: Config, arguments: argparse.Namespace) -> int:
    survey = take_survey(config, arguments.frontend_url, arguments.timeout_secs)
    findings = list(find_problems(survey))
    if arguments.json:
        print(as_json(survey, findings), flush=True)
    else:
        start = (_CLEAR_SCREEN if sys.stdout.isatty() else "\n") if arguments.watch else ""
        print(start + as_text(survey, findings, config.discovery_backend), flush=True)
    return int(bool(findings))


def main(argv: list[str]) -> int:
    arguments = parser().parse_args(argv)
    # This then ends the survey's process too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        config = _config(arguments)
        while arguments.watch:
            _show(config, arguments)
            time.sleep(_REFRESH_SECS)
        return _show(config, arguments)
    except ConfigError as error:
        return refuse(error.problems)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Python would otherwise try to write the rest at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
