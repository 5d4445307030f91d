"""Reads flags, variables and the engine's config once, into a frozen Config."""

import argparse
import dataclasses
import difflib
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from sidecar.common import ConfigError, printable
from sidecar.worker.config import values
from sidecar.worker.config.engine_args import EngineArgs, engine_key
from sidecar.worker.config.settings import (
    DEFAULT,
    ENGINE_CONFIG,
    ROUTER_OPTIONS,
    Config,
    Place,
    Setting,
)

__all__ = ["Config", "ConfigError"]

T = TypeVar("T", bound=Place)


def settings_of(kind: type[Place]) -> dict[str, Setting]:
    """The required ones come first."""
    found = {f.name: f.metadata["setting"] for f in dataclasses.fields(kind) if f.metadata}
    for name, setting in found.items():
        variable = setting.variable and setting.variable.replace("*", name.upper())
        found[name] = dataclasses.replace(setting, variable=variable)
    return dict(sorted(found.items(), key=lambda item: not item[1].required))


SETTINGS = settings_of(Config)
PARSER_SETTINGS = ("dyn_tool_call_parser", "dyn_reasoning_parser")
_EXCLUSIVE = (
    ("disable_kv_events", "publish_kv_events"),
    ("disable_kv_events", "relay_only"),
    ("subagent_affinity_auth_key", "subagent_affinity_auth_key_file"),
)
_REFUSED = ("route_to_encoder", "enable_rl")
# How Dynamo's in-process TensorRT-LLM worker spells them. Ours come first.
OTHER_FLAGS = {
    "model_path": "--model",
    "context_length": "--max-seq-len",
    "endpoint_types": "--dyn-endpoint-types",
    "dyn_structural_tag": "--dyn-enable-structural-tag",
}
OTHER_VARIABLES = {
    "model_path": "DYN_TRTLLM_MODEL",
    "served_model_name": "DYN_TRTLLM_SERVED_MODEL_NAME",
    "context_length": "DYN_TRTLLM_MAX_SEQ_LEN",
    "disaggregation_mode": "DYN_TRTLLM_DISAGGREGATION_MODE",
    "dyn_structural_tag": "DYN_ENABLE_STRUCTURAL_TAG",
}
# Settings that the engine's config has too, each with its key there and a reader for that.
ENGINE_KEYS = {
    "kv_transfer_timeout_secs": (
        "cache_transceiver_config.kv_transfer_timeout_ms",
        values.milliseconds,
    ),
    "revision": ("revision", values.revision),
    "tokenizer": ("tokenizer", values.model_path),
}
# The engine's settings may hold a password, and a key may be given in place of its file.
_NEVER_SHOWN = ("override_engine_args", "subagent_affinity_auth_key_file")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def spellings(name: str) -> list[str]:
    return [flag_of(name), *filter(None, [OTHER_FLAGS.get(name)])]


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def _format_args(self, action: argparse.Action, default_metavar: str) -> str:
        # Values are optional to argparse only so that we can report a missing one with the rest.
        return str(action.metavar)


def _argument_parser(epilog: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trtllm-sidecar",
        usage="trtllm-sidecar --grpc-endpoint HOST:PORT --model-path MODEL [options]",
        description="Make a trtllm-serve OpenEngine server a Dynamo worker.",
        epilog=epilog,
        formatter_class=_HelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "-V", "--version", action="version", version=f"%(prog)s {version('trtllm-sidecar')}"
    )
    for name, setting in SETTINGS.items():
        if not setting.has_flag:
            continue
        notes = [setting.variable, setting.default and f"default {setting.default}"]
        if setting.required:
            notes.append("required")
        details = "; ".join(note for note in notes if note)
        about = f"{setting.about} ({details})" if details else setting.about
        for flag in spellings(name):
            parser.add_argument(
                flag,
                dest=flag,
                nargs="?",
                const="true" if setting.is_switch else "",
                metavar="[true|false]" if setting.is_switch else "VALUE",
                help=about if flag == flag_of(name) else argparse.SUPPRESS,
            )
            if setting.is_switch or setting.read is values.boolean:
                negated = flag.replace("--", "--no-", 1)
                parser.add_argument(
                    negated, dest=flag, action="store_const", const="false", help=argparse.SUPPRESS
                )
    return parser


def _unknown_arguments(arguments: Sequence[str], flags: Sequence[str]) -> Iterator[str]:
    after_flag = False
    for argument in arguments:
        flag = argument.partition("=")[0]
        if flag.startswith("-"):
            close = difflib.get_close_matches(flag, flags, n=1)
            remedy = f"did you mean {close[0]}?" if close else "see --help"
            if key := engine_key(flag.lstrip("-").replace("-", "_")):
                remedy = f"that is the engine's setting, so put {key} into its config file"
            yield f"{printable(flag, 80)}: no such flag; {remedy}"
        elif not after_flag:
            yield f"{printable(argument, 80)}: not a flag or a command; see --help"
        after_flag = argument == flag and flag.startswith("-")


def _conflicts(parsed: Mapping[str, Any]) -> Iterator[str]:
    if parsed.get("topology_enabled") and not parsed.get("kv_transfer_domain"):
        yield "DYN_TOPOLOGY_ENABLED needs DYN_KV_TRANSFER_DOMAIN; set it to a domain, such as zone"
    for one, other in _EXCLUSIVE:
        if parsed.get(one) and parsed.get(other):
            yield f"{flag_of(one)} contradicts {flag_of(other)}; leave one out"
    if parsed.get("kv_events_replay_endpoint") and parsed.get("kv_events_endpoint", True) is None:
        yield "--kv-events-replay-endpoint needs --kv-events-endpoint; pass both"
    for name in ROUTER_OPTIONS:
        if parsed.get(name) is not None and parsed.get("router_mode", True) is None:
            yield (
                f"{flag_of(name)} needs --router-mode, since a worker replaces all of the "
                "frontend's router settings or none; pass both"
            )
    if parsed.get("revision") and parsed.get("model_path") and Path(parsed["model_path"]).is_dir():
        yield "--revision applies to a Hugging Face id, and the model is a folder; leave it out"


def _take_from_engine_args(parsed: dict[str, Any], sources: dict[str, str]) -> Iterator[str]:
    """Fills in what no flag or variable has set, and gives the problems."""
    layers = parsed.get("extra_engine_args"), parsed.get("override_engine_args")
    parsed["engine_args"] = args = EngineArgs.layered(*layers)
    for name, (key, read) in ENGINE_KEYS.items():
        applies = name != "revision" or not Path(parsed.get("model_path", "")).is_dir()
        if (value := args.get(key)) is not None and sources[name] == DEFAULT and applies:
            try:
                parsed[name] = read(str(value))
                sources[name] = ENGINE_CONFIG
            except ValueError as error:
                yield f"{key} in the engine's config: {error}, or pass {flag_of(name)}"


def _given(name: str, flags: Mapping[str, Any], environ: Mapping[str, str]) -> tuple[Any, str]:
    """A setting's text, or None, and where it comes from."""
    for flag in spellings(name):
        if flags.get(flag) is not None:
            return flags[flag], flag
    for variable in (SETTINGS[name].variable, OTHER_VARIABLES.get(name)):
        if variable and environ.get(variable, "").strip():
            return environ[variable], variable
    return SETTINGS[name].default, DEFAULT


def parse_config(
    argv: Sequence[str],
    environ: Mapping[str, str],
    further_flags: Sequence[str] = (),
    refused: Sequence[str] = (),
    *,
    texts: Mapping[str, str] | None = None,
    unneeded: Mapping[str, Any] | None = None,
    epilog: str = "",
) -> Config:
    """The rest is for other commands. Their `further_flags`, and the settings that they have
    `refused`, serve to guess at a mistyped flag. `texts` are those of flags that they have read
    themselves, and `unneeded` has values for required settings that they do without."""
    flags, unknown = _argument_parser(epilog).parse_known_args(argv)
    # A key that starts with a dash is taken for a flag.
    keys = {after for flag, after in pairwise(argv) if flag == "--subagent-affinity-auth-key"}
    usable = [name for name in SETTINGS if name not in (*_REFUSED, *refused)]
    known = [*(flag_of(name) for name in usable if SETTINGS[name].has_flag), *further_flags]
    problems = list(_unknown_arguments([a for a in unknown if a not in keys], known))
    if sum(word.partition("=")[0] == "--extra-engine-args" for word in argv) > 1:
        problems.append(
            "--extra-engine-args is given twice; pass the second as --override-engine-args @FILE"
        )
    given = {**vars(flags), **(texts or {})}
    return read_settings(Config, given, environ, unneeded, problems)


def read_settings(
    kind: type[T],
    flags: Mapping[str, str | None],
    environ: Mapping[str, str],
    unneeded: Mapping[str, Any] | None = None,
    earlier_problems: Sequence[str] = (),
) -> T:
    """A flag beats a variable. An empty variable counts as unset."""
    problems = list(earlier_problems)
    parsed: dict[str, Any] = dict(unneeded or {})
    sources: dict[str, str] = {}
    for name, setting in settings_of(kind).items():
        text, source = _given(name, flags, environ)
        if setting.default == values.AUTO and text.strip() == values.AUTO:
            text = None
            source = DEFAULT
        sources[name] = source
        if text is None and name in parsed:
            continue
        if text is None and setting.required:
            alternative = f" or set {setting.variable}" if setting.variable else ""
            problems.append(f"{flag_of(name)} is missing: pass it{alternative} ({setting.about})")
        elif text == "":
            problems.append(f"{source} needs a value, after = if it starts with -: {setting.about}")
        else:
            try:
                parsed[name] = None if text is None else setting.read(text.strip())
            except ValueError as error:
                # A URL may hold a password.
                shown = "a value with @" if "@" in str(text) else f"'{printable(text, 80)}'"
                shown = "the value" if name in _NEVER_SHOWN else shown
                problems.append(f"{source}: cannot use {shown}: {error}")
    problems += _conflicts(parsed)
    if kind is Config:
        problems += _take_from_engine_args(parsed, sources)
    if problems:
        raise ConfigError(*problems)
    return kind(**parsed, sources=sources)
