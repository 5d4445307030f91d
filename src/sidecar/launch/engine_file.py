"""--write-engine-args: the config of an engine that something else starts, such as a kubelet."""

import logging
from dataclasses import replace
from pathlib import Path

import yaml

from sidecar.common.role import Role
from sidecar.config import Config
from sidecar.config.engine_args import EngineArgs
from sidecar.launch.engine_config import EngineConfig
from sidecar.launch.options import EngineNeeds, LaunchError

logger = logging.getLogger(__name__)

# Each rank adds its number to both.
_EVENTS_PORT = 5557
_REPLAY_PORT = 6557


def write_engine_file(config: Config, path: Path) -> Config:
    """Returns the sidecar's settings, with the engine's as they were written."""
    role = config.disaggregation_mode
    needs = EngineNeeds(
        transceiver_asked_by=None if role is Role.AGGREGATED else f"the role {role}",
        gpus=config.gpus_per_node and config.gpus_per_node * config.engine_nodes,
        remote_ranks=config.engine_nodes > 1 and not config.kv_events_local_only,
    )
    engine = EngineConfig(config, needs, _EVENTS_PORT, _REPLAY_PORT)
    given = filter(None, (config.extra_engine_args, config.override_engine_args))
    if any(path.resolve() == Path(args.origin).expanduser().resolve() for args in given):
        raise LaunchError("--write-engine-args would overwrite your own file; name another")
    try:
        # A sidecar may restart just as its engine reads the file.
        draft = path.with_name(f".{path.name}")
        draft.write_text(yaml.safe_dump(engine.values))
        draft.replace(path)
    except (OSError, ValueError) as error:
        raise LaunchError(
            f"--write-engine-args: {error}; name a file in a writable folder"
        ) from None
    for line in engine.describe():
        logger.info("engine config: %s", line, extra={"always": True})
    for warning in engine.warnings():
        logger.warning("%s", warning)
    written = EngineArgs(str(path), engine.values)
    return replace(config, extra_engine_args=written, override_engine_args=None)
