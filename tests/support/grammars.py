"""Real xgrammar, in the version of each engine line."""

import functools
import multiprocessing
import os
import sys
from pathlib import Path

from tests.support.forking import Fork

# To put first on a process's path. `make test` installs the older one.
XGRAMMAR_PATHS = {"1.3": str(Path(sys.prefix, "xgrammar-0.1.32")), "1.4": ""}
VERSIONS = {"1.3": "0.1.32", "1.4": "0.2.8"}


def with_xgrammar_of(line, variables):
    paths = (XGRAMMAR_PATHS[line], variables.get("PYTHONPATH"))
    return {**variables, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


@functools.cache
def _judge(line):
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        Fork(_answer, [theirs], with_xgrammar_of(line, os.environ), os.devnull)
    return ours


def verdicts(guided, text):
    """For each line, whether `text` is a whole answer under a Generate call's `guided`."""
    for line in VERSIONS:
        _judge(line).send((guided, text))
    replies = {line: _judge(line).recv() for line in VERSIONS}
    for line, (version, verdict) in replies.items():
        assert version == VERSIONS[line], "run `make test`, which installs both versions"
        assert isinstance(verdict, bool), f"{version} cannot compile {guided}: {verdict}"
    return {line: verdict for line, (_, verdict) in replies.items()}


def allows(guided, text):
    found = verdicts(guided, text)
    assert found["1.3"] == found["1.4"], (found, text, guided)
    return found["1.4"]


def _answer(connection):
    from importlib.metadata import version

    import xgrammar

    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1)
    ours = version("xgrammar")
    while True:
        guided, text = connection.recv()
        ((mode, guide),) = guided.items()
        try:
            grammar = getattr(compiler, f"compile_{mode.removeprefix('ebnf_')}")(guide)
        except RuntimeError as error:
            verdict = str(error)
        else:
            matcher = xgrammar.GrammarMatcher(grammar, terminate_without_stop_token=True)
            verdict = matcher.accept_string(text) and matcher.is_terminated()
        connection.send((ours, verdict))
