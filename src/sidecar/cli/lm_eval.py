"""`trtllm-sidecar lm-eval`: lm-eval's own command, which then also knows the model `dynamo`."""

import importlib
import importlib.util
import sys

from sidecar.cli import refuse


def main(argv: list[str]) -> int:
    if not importlib.util.find_spec("lm_eval"):
        return refuse(["lm-eval is missing; install the sidecar with its extra `eval`"])
    importlib.import_module("sidecar.evaluation")
    sys.argv = ["lm-eval", *argv]
    importlib.import_module("lm_eval.__main__").cli_evaluate()
    return 0
