"""Check a model's chat template and find its parsers, with no GPU. Exits with 1 on a failure."""

import argparse
import logging
import os
from dataclasses import replace

import uvloop

from sidecar.cli import exit_on_sigterm, flags_of, new_parser
from sidecar.common import Role, SidecarError
from sidecar.common.network import Address
from sidecar.tools import Finding, checks_as_json, has_failure, totals
from sidecar.worker.config import (
    PARSER_SETTINGS,
    SETTINGS,
    Config,
    flag_of,
    parse_config,
)

_SHARED = ("revision", "tokenizer", "custom_jinja_template", *PARSER_SETTINGS)


def parser() -> argparse.ArgumentParser:
    epilog = "The sidecar's other flags may stay in place, and its variables apply."
    parser = new_parser("check-model", "MODEL [options]", __doc__, epilog)
    parser.add_argument("model", metavar="MODEL", help="Hugging Face id or folder")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    for name in _SHARED:
        parser.add_argument(flag_of(name), metavar="VALUE", help=SETTINGS[name].about)
    return parser


async def _check(config: Config) -> tuple[list[Finding], dict[str, str | None]]:
    """The rows, and the parser for each of the two settings."""
    # Imported late, since Dynamo reads DYN_LOG when it is.
    from sidecar.worker.model import prepare_model
    from sidecar.worker.model.private_frontend import run_private
    from sidecar.worker.model.sources import ModelUnusable

    parsers: dict[str, str | None] = dict.fromkeys(PARSER_SETTINGS)
    try:
        model = await prepare_model(config)
    except ModelUnusable as error:
        return [Finding.of("files", "model", error)], parsers
    rows = [Finding.of("files", "model", "the frontend loads them")]
    if "chat" not in config.endpoint_types:
        return rows, parsers
    job = {
        "folder": str(model.folder),
        "custom_template": config.custom_jinja_template,
        "template_file": model.template_file,
        "named": {name: getattr(config, name) for name in parsers},
    }
    report = await run_private("sidecar.tools.check_model:check_in_child", job)
    if not (result := report.result):
        failure = report.error or SidecarError("the checks did not finish", "try an idle host")
        return [Finding.of("files", "model", failure)], parsers
    rows += (Finding(**row) for row in result["rows"])
    return rows, {name: result["parsers"][name] for name in parsers}


def _read_config(arguments: argparse.Namespace, others: list[str]) -> Config:
    given = {name: getattr(arguments, name) for name in _SHARED} | {"model_path": arguments.model}
    config = parse_config(
        others,
        os.environ,
        flags_of(parser()),
        texts={flag_of(name): text for name, text in given.items() if text is not None},
        unneeded={"grpc_endpoint": Address()},
    )
    routes = ("chat",) if "chat" in config.endpoint_types else config.endpoint_types
    return replace(
        config, verify_model=True, endpoint_types=routes, disaggregation_mode=Role.AGGREGATED
    )


def main(argv: list[str]) -> int:
    arguments, others = parser().parse_known_args(argv)
    # The rows say all that a sidecar would log.
    logging.disable(logging.WARNING)
    os.environ.setdefault("DYN_LOG", "error")
    exit_on_sigterm()
    rows, parsers = uvloop.run(_check(_read_config(arguments, others)))
    flags = [word for name, found in parsers.items() if found for word in (flag_of(name), found)]
    if arguments.json:
        print(checks_as_json(rows, flags=flags))
    else:
        print(*(line for row in rows for line in row.table_lines()), "", totals(rows), sep="\n")
        if flags:
            print(f"\nThe sidecar needs no flag for these:\n  {' '.join(flags)}")
    return int(has_failure(rows))
