"""How long each xgrammar takes to compile a constraint, against the sidecar's estimate.

The vocabulary is 150,000 tokens of two public tokenizers. One thread compiles, and the engine has
eight, so the estimate should lie between an eighth of the CPU time and all of it.

On a 2-core x86-64 machine, in seconds:

                                   estimate   0.1.32   0.2.8
    128 tools of 8 arguments, JSON      2.1      1.5     1.1
    the same as XML                     4.0      7.5     2.2
    3,000 choices                       1.6      1.2     0.6
    300 optional properties             2.0      2.8     0.7
    six different maxLengths            4.1     27.8    24.8
"""

import json
import os
import random
import resource
import string
import subprocess
import sys
import time

from sidecar.worker.constraints import formats
from sidecar.worker.constraints.constraint import Constraint, choice_regex
from tests.support.grammars import VERSIONS, with_xgrammar_of

_TOKENIZERS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "FacebookAI/xlm-roberta-base")
_GIVE_UP_SECS = 45
_random = random.Random(0)
TEXT = {"type": "string"}


def words(count):
    return ["".join(_random.choices(string.ascii_lowercase, k=12)) for _ in range(count)]


def keys(count, required, rule=TEXT):
    names = words(count)
    properties = dict.fromkeys(names, rule)
    return {"type": "object", "properties": properties, "required": names[:required]}


def patterns(count, form="{}"):
    names = words(count)
    properties = {name: TEXT | {"pattern": form.format(name[:6])} for name in names}
    return {"type": "object", "properties": properties, "required": names}


def referring(count, target):
    """Its arguments all refer to one definition, beside many that they do not use."""
    definitions = {name: keys(4, 4) for name in words(100)} | {"used": target}
    return keys(count, 1, {"$ref": "#/$defs/used"}) | {"$defs": definitions}


def tools(count, style, make=lambda: keys(8, 3)):
    def call(name):
        arguments = formats.json_value(make()) | {"style": style}
        return formats.tag(f"<call>{name}", arguments, "</call>")

    tags = list(map(call, words(count)))
    outer = {"type": "triggered_tags", "triggers": ["<call>"], "tags": tags, "at_least_one": True}
    return Constraint.of_format(outer)


_LIMITED = {name: TEXT | {"maxLength": 50 * n} for n, name in enumerate(words(6), 1)}
USUAL = {
    "36 tools as JSON": tools(36, "json"),
    "128 tools as JSON": tools(128, "json"),
    "128 tools as XML": tools(128, "qwen_xml"),
    "3,000 choices": Constraint("choice", words(3000)),
    "an enum of 3,000": Constraint("json", {"enum": words(3000)}),
    "3,000 required properties": Constraint("json", keys(3000, 3000)),
    "300 optional properties": Constraint("json", keys(300, 0)),
    "6 different maxLengths": Constraint("json", keys(0, 0) | {"properties": _LIMITED}),
    "40 patterns without anchors": Constraint("json", patterns(40)),
    "1,000 patterns with anchors": Constraint("json", patterns(1000, "^{}$")),
    "36 tools that take no empty string": tools(
        36, "json", lambda: keys(4, 2, TEXT | {"minLength": 1})
    ),
    "a tool with 20 references": tools(1, "json", lambda: referring(20, keys(8, 3))),
    "an e-mail address": Constraint("regex", r"[\w.+-]{1,64}@[a-z0-9.-]{1,63}\.[a-z]{2,10}"),
    "a grammar of 300 rules": Constraint(
        "grammar",
        "root ::= r0\nr300 ::= [0-9]+\n"
        + "".join(
            f'r{n} ::= "{word}." [ ]* r{n + 1}? | [a-z]\n' for n, word in enumerate(words(300))
        ),
    ),
}
_REPEATED = "repeated or optional parts"
STALLING = {
    "20,000 choices": ("choices", Constraint("choice", words(20_000))),
    "an enum of 20,000": ("enum values", Constraint("json", {"enum": words(20_000)})),
    "1,000 optional properties": ("optional properties", Constraint("json", keys(1000, 0))),
    "200 optional letters": (_REPEATED, Constraint("regex", "a?" * 200)),
    "nested counts": (_REPEATED, Constraint("regex", "((a{99}){99}){99}")),
    "400 tools as XML": ("tools and properties", tools(400, "qwen_xml")),
    "1,000 patterns without anchors": (_REPEATED, Constraint("json", patterns(1000))),
    "20 references to a long enum": (
        "enum values",
        tools(1, "json", lambda: referring(20, {"enum": words(1000)})),
    ),
    "1,000 dots": (_REPEATED, Constraint("regex", "." * 1000)),
    "a constant of 1 MB": ("enum values", Constraint("json", {"const": "".join(words(85_000))})),
}


def chosen():
    """With --all, also those that the sidecar refuses, which take minutes."""
    refused = {name: constraint for name, (_, constraint) in STALLING.items()}
    return USUAL | refused if "--all" in sys.argv else USUAL


def estimate(constraint):
    return max(form.check_compile_time(10**9) for form in (constraint, constraint.repaired()))


def _compile(compiler, constraint):
    value = constraint.repaired().value
    text = choice_regex(value) if constraint.mode == "choice" else value
    method = {"json": "json_schema", "choice": "regex"}.get(constraint.mode, constraint.mode)
    getattr(compiler, f"compile_{method}")(text if isinstance(text, str) else json.dumps(text))


def _print_times():
    import xgrammar
    from tokenizers import Tokenizer

    first, second = map(Tokenizer.from_pretrained, _TOKENIZERS)
    pieces = [first.decode([n]) for n in range(first.get_vocab_size())]
    pieces += [second.id_to_token(n).replace("▁", " ") for n in range(second.get_vocab_size())]
    vocabulary = xgrammar.TokenizerInfo(
        [piece for piece in dict.fromkeys(pieces) if piece][:150_000]
    )
    for constraint in chosen().values():
        if not (child := os.fork()):
            resource.setrlimit(resource.RLIMIT_CPU, (_GIVE_UP_SECS, _GIVE_UP_SECS))
            began = time.process_time()
            _compile(xgrammar.GrammarCompiler(vocabulary, max_threads=1), constraint)
            print(f"{time.process_time() - began:.1f}", flush=True)
            os._exit(0)
        if os.WIFSIGNALED(os.waitpid(child, 0)[1]):
            print(f"over {_GIVE_UP_SECS}", flush=True)


def main():
    command = [sys.executable, "-m", "benchmarks.constraints", "--one-version", *sys.argv[1:]]
    runs = [
        subprocess.Popen(command, env=with_xgrammar_of(line, os.environ), stdout=subprocess.PIPE)
        for line in VERSIONS
    ]
    columns = [run.communicate()[0].decode().splitlines() for run in runs]
    print(f"| Constraint | Estimate, s | {' | '.join(f'{v}, CPU s' for v in VERSIONS.values())} |")
    for (name, constraint), *times in zip(chosen().items(), *columns, strict=True):
        print(f"| {name} | {estimate(constraint):.1f} | {' | '.join(times)} |")


if __name__ == "__main__":
    _print_times() if "--one-version" in sys.argv else main()
