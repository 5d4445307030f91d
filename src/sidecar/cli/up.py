"""Start Dynamo's frontend, the engines and their sidecars on this host."""

import argparse
import os
import shlex
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from sidecar.cli import exit_on_sigterm, flags_of, new_parser
from sidecar.common import Role
from sidecar.common.network import Address
from sidecar.tools.up import Launch
from sidecar.tools.up.commands import FOLDER, script_lines
from sidecar.tools.up.preflight import DEFAULT_BASE_PORT, DEFAULT_HTTP_PORT, Preflight
from sidecar.tools.up.processes import say
from sidecar.tools.up.progress import summary
from sidecar.tools.up.supervisor import supervise
from sidecar.worker.config import (
    SETTINGS,
    Config,
    ConfigError,
    flag_of,
    parse_config,
    spellings,
    values,
)
from sidecar.worker.config.engine_args import (
    OVERRIDES,
    EngineArgs,
    from_file,
    from_text,
)
from sidecar.worker.config.values import checked

# The sidecar's flags that also shape the engine, with their help.
_SHARED_VALUES = {
    "context_length": "prompt plus output tokens (else the file's max_seq_len, else the model's)",
    "served_model_name": "name that clients ask for (else MODEL)",
    "extra_engine_args": "your YAML file for all engines; it overrides our defaults",
    "override_engine_args": "settings that override that file: JSON, or @FILE",
}
_SHARED_SWITCHES = {
    "publish_kv_events": "publish KV events, whatever the routing",
    "publish_metrics": "turn on the engines' metrics, and pass them on",
}
_SET_BY_UP = (
    "grpc_endpoint",
    "model_path",
    "disaggregation_mode",
    "probe_port",
    "probe_host",
    "discovery_backend",
    "request_plane",
    "response_plane",
    "event_plane",
    "kv_events_endpoint",
    "engine_metrics_url",
    "relay_only",
    "start_cordoned",
    "write_engine_args",
)
_ENGINE_VARIABLE = SETTINGS["grpc_endpoint"].variable
_LEGS = (Role.PREFILL, Role.DECODE)
# These belong to one `up` alone, so the command for further workers leaves them out.
_OWN_OPTIONS = (
    "model",
    "served_model_name",
    "http_host",
    "http_port",
    "base_port",
    "migration_limit",
    "ask",
    "etcd",
    "no_frontend",
)


class _Once(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, given: Any, value: Any, *_: Any) -> None:
        if getattr(given, self.dest) is not None:
            parser.error(
                f"{self.option_strings[0]} is given twice. For a pair, use --prefill-engine-args "
                "and --decode-engine-args; to change a file's values, use --override-engine-args, "
                "--prefill-override-engine-args or --decode-override-engine-args, once each"
            )
        setattr(given, self.dest, value)


def parser() -> argparse.ArgumentParser:
    epilog = (
        "GPUs are taken in the order of CUDA_VISIBLE_DEVICES, else of nvidia-smi. Other flags, "
        "such as --dyn-tool-call-parser and --dyn-reasoning-parser, go to every sidecar."
    )
    parser = new_parser("up", "MODEL [options] [flags for every sidecar]", __doc__, epilog)
    add = parser.add_argument
    count = checked(values.integer(1, 1024))
    add("model", metavar="MODEL", help="Hugging Face id or folder")
    add("--workers", type=count, default=1, metavar="N", help="aggregated or decode workers (1)")
    add("--disagg", action="store_true", help="separate prefill and decode")
    add("--prefill-workers", type=count, metavar="N", help="implies --disagg (1)")
    add("--kv-routing", action="store_true", help="route by the workers' KV caches")
    add("--tp-size", type=count, metavar="N", help="tensor parallelism of each engine (1)")
    for name, about in _SHARED_VALUES.items():
        action = _Once if name.endswith("engine_args") else "store"
        add(flag_of(name), action=action, metavar="VALUE", help=about)
    for role in _LEGS:
        about = f"a further file, for the {role} engines; implies --disagg"
        add(f"--{role}-engine-args", action=_Once, metavar="FILE", help=about)
        about = f"further overrides, for the {role} engines"
        add(f"--{role}-override-engine-args", action=_Once, metavar="VALUE", help=about)
    for name, about in _SHARED_SWITCHES.items():
        add(flag_of(name), nargs="?", const="true", metavar="true|false", help=about)
    engines = "trtllm-serve, or the fake engine with MODEL on the CPU or with scripted tokens"
    add("--engine", choices=("trtllm", "cpu", "scripted"), default="trtllm", help=engines)
    add("--trtllm-version", choices=("1.3", "1.4"), help="else trtllm-serve is asked, or 1.4")
    launcher = "a command to put before trtllm-serve, such as srun; it then assigns the GPUs"
    add("--launcher", type=checked(shlex.split), default=(), metavar="COMMAND", help=launcher)
    add("--http-host", type=checked(values.name), default="127.0.0.1", help="(127.0.0.1)")
    http = f"({DEFAULT_HTTP_PORT}); with 0, another is taken if that is busy"
    add("--http-port", type=checked(values.integer(0, 65535)), default=DEFAULT_HTTP_PORT, help=http)
    base = f"first of the workers' ports (the first free range from {DEFAULT_BASE_PORT})"
    add("--base-port", type=checked(values.integer(1, 65535)), help=base)
    moves = "times that a cut request may move to another worker (3)"
    add("--migration-limit", type=checked(values.integer(0, 1000)), default=3, help=moves)
    restarts = "start a dead engine again, and serve on; that is the default"
    add("--restart-engines", action=argparse.BooleanOptionalAction, default=True, help=restarts)
    etcd = "join the fleet in this etcd, such as http://etcd:2379"
    add("--etcd", type=checked(values.name), metavar="URLS", help=etcd)
    add("--no-frontend", action="store_true", help="start only workers; it needs --etcd")
    add("--ask", metavar="TEXT", help="send this chat message when ready, and print the answer")
    add("--dry-run", action="store_true", help="print the shell commands, and start nothing")
    return parser


def _sidecar_config(arguments: argparse.Namespace, others: list[str]) -> Config:
    given = {flag.partition("=")[0] for flag in others}
    if taken := [flag for name in _SET_BY_UP for flag in spellings(name) if flag in given]:
        raise ConfigError(*[f"`up` sets {flag} for each worker; leave it out" for flag in taken])
    if (key := flag_of("subagent_affinity_auth_key")) in given:
        raise ConfigError(f"`up` would show {key} in its commands; use {key}-file")
    shared = {name: getattr(arguments, name) for name in (*_SHARED_VALUES, *_SHARED_SWITCHES)}
    shared["model_path"] = arguments.model
    config = parse_config(
        others,
        {name: value for name, value in os.environ.items() if name != _ENGINE_VARIABLE},
        flags_of(parser()),
        _SET_BY_UP,
        texts={flag_of(name): value for name, value in shared.items() if value is not None},
        unneeded={"grpc_endpoint": Address()},
    )
    # Our flags and variables beat the user's variables for the others.
    if left := [
        config.sources[n] for n in ("relay_only", "kv_events_endpoint") if getattr(config, n)
    ]:
        raise ConfigError(*[f"`up` cannot work with {variable}; unset it" for variable in left])
    if arguments.kv_routing and config.disable_kv_events:
        source = config.sources["disable_kv_events"]
        raise ConfigError(f"--kv-routing contradicts {source}; leave one out")
    return config


def _role_args(
    arguments: argparse.Namespace, kind: str, read: Callable[[str], EngineArgs]
) -> dict[Role, EngineArgs]:
    found = {}
    for role in _LEGS:
        name = f"{role}_{kind}"
        if (text := getattr(arguments, name)) is not None:
            try:
                args = read(text)
            except ValueError as error:
                raise ConfigError(f"{flag_of(name)}: {error}") from None
            found[role] = replace(args, origin=flag_of(name)) if args.origin == OVERRIDES else args
    return found


def _worker_options(arguments: argparse.Namespace) -> Iterator[str]:
    defaults = parser()
    for name, value in vars(arguments).items():
        if name not in _OWN_OPTIONS and value != defaults.get_default(name):
            # Overrides may hold a secret.
            secret = "override" in name and not value.startswith("@")
            text = shlex.join(value) if name == "launcher" else "AS_BEFORE" if secret else value
            yield flag_of(name) if value is True else f"{flag_of(name)}={text}"


def read_launch(argv: list[str]) -> Launch:
    arguments, others = parser().parse_known_args(argv)
    role_files = _role_args(arguments, "engine_args", from_file)
    role_overrides = _role_args(arguments, "override_engine_args", from_text)
    prefills = arguments.prefill_workers or int(any((arguments.disagg, role_files, role_overrides)))
    if arguments.no_frontend and (arguments.ask or not arguments.etcd):
        raise ConfigError(
            "--no-frontend needs --etcd, where a frontend finds the workers, and no --ask"
        )
    if arguments.launcher and prefills + arguments.workers > 1:
        raise ConfigError("--launcher gives all GPUs to one engine; start a single worker")
    rest = Role.DECODE if prefills else Role.AGGREGATED
    given = {f.name: getattr(arguments, f.name) for f in fields(Launch) if f.name in arguments}
    return Launch(
        config=_sidecar_config(arguments, others),
        sidecar_flags=tuple(others),
        roles=(Role.PREFILL,) * prefills + (rest,) * arguments.workers,
        role_files=role_files,
        role_overrides=role_overrides,
        has_frontend=not arguments.no_frontend,
        worker_options=(*_worker_options(arguments), *others),
        **given,
    )


def _run(launch: Launch, folder: Path) -> int:
    if not (launch.dry_run or launch.is_fake):
        say("checking this host")
    plan = Preflight(launch).plan(folder)
    for line in summary(plan):
        say(line)
    if not launch.dry_run:
        return supervise(plan)
    print(*script_lines(plan), sep="\n")
    return 0


def main(argv: list[str]) -> int:
    launch = read_launch(argv)
    if launch.dry_run:
        return _run(launch, FOLDER)
    # Until the supervisor has its own handler.
    exit_on_sigterm()
    with tempfile.TemporaryDirectory(prefix="trtllm-sidecar-") as folder:
        return _run(launch, Path(folder))
