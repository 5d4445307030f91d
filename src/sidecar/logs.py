"""Sends our log lines through Dynamo's logging, so that DYN_LOG and JSONL output apply."""

import logging
import os
import re

from dynamo._core import log_message

_LEVEL_NAMES = {logging.DEBUG: "debug", logging.INFO: "info", logging.WARNING: "warn"}


class _DynamoHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = _LEVEL_NAMES.get(record.levelno, "error")
        log_message(level, self.format(record), record.name, record.filename, record.lineno)


def configure_logging() -> None:
    logging.basicConfig(handlers=[_DynamoHandler()], format="%(message)s", force=True)
    # Dynamo does the filtering. This only saves formatting lines that it would drop.
    verbose = re.search("debug|trace", os.environ.get("DYN_LOG", ""), re.IGNORECASE)
    logging.getLogger("sidecar").setLevel(logging.DEBUG if verbose else logging.INFO)
