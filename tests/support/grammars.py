"""Real xgrammar, in the version of each engine line. As a program, it answers for one version."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

# To put first on a process's path. `make test` installs the older one.
XGRAMMAR_PATHS = {"1.3": str(Path(sys.prefix, "xgrammar-0.1.32")), "1.4": ""}
VERSIONS = {"1.3": "0.1.32", "1.4": "0.2.8"}


def with_xgrammar_of(line, variables):
    paths = (XGRAMMAR_PATHS[line], variables.get("PYTHONPATH"))
    return {**variables, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


@functools.cache
def _judge(line):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    variables = with_xgrammar_of(line, os.environ)
    return subprocess.Popen([sys.executable, __file__], env=variables, text=True, **pipes)


def verdicts(guided, text):
    """For each line, whether `text` is a whole answer under a Generate call's `guided`."""
    for line in VERSIONS:
        print(json.dumps([guided, text]), file=_judge(line).stdin, flush=True)
    replies = {line: json.loads(_judge(line).stdout.readline()) for line in VERSIONS}
    for line, (version, verdict) in replies.items():
        assert version == VERSIONS[line], "run `make test`, which installs both versions"
        assert isinstance(verdict, bool), f"{version} cannot compile {guided}: {verdict}"
    return {line: verdict for line, (_, verdict) in replies.items()}


def allows(guided, text):
    found = verdicts(guided, text)
    assert found["1.3"] == found["1.4"], (found, text, guided)
    return found["1.4"]


def _answer():
    from importlib.metadata import version

    import xgrammar

    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1)
    ours = version("xgrammar")
    for question in sys.stdin:
        guided, text = json.loads(question)
        ((mode, guide),) = guided.items()
        try:
            grammar = getattr(compiler, f"compile_{mode.removeprefix('ebnf_')}")(guide)
        except RuntimeError as error:
            verdict = str(error)
        else:
            matcher = xgrammar.GrammarMatcher(grammar, terminate_without_stop_token=True)
            verdict = matcher.accept_string(text) and matcher.is_terminated()
        print(json.dumps([ours, verdict]), flush=True)


if __name__ == "__main__":
    _answer()
