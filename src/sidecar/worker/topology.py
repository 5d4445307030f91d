"""Where this worker runs, as Dynamo's operator describes it: one file for each domain."""

import asyncio
import logging
import time
from pathlib import Path

from sidecar.config import Config

logger = logging.getLogger(__name__)

# The operator copies node labels to the pod after it is scheduled.
_WAIT_SECS = 30


class TopologyMissing(Exception):
    pass


def _read_domains(folder: Path) -> dict[str, str]:
    try:
        files = [path for path in folder.iterdir() if path.is_file()]
        found = {p.name: p.read_text().strip() for p in files if not p.name.startswith(".")}
    except (OSError, UnicodeError):
        return {}
    return {domain: value for domain, value in found.items() if value}


async def wait_for_topology(config: Config) -> dict[str, str]:
    if not config.topology_enabled:
        return {}
    folder, wanted = Path(config.topology_folder), config.kv_transfer_domain
    logger.info("reading topology domain %s from %s", wanted, folder)
    deadline = time.monotonic() + _WAIT_SECS
    while wanted not in (domains := _read_domains(folder)):
        if time.monotonic() > deadline:
            raise TopologyMissing(
                f"{folder} has no value for the domain {wanted} after {_WAIT_SECS} s; check the "
                "node's labels, DYN_KV_TRANSFER_DOMAIN and DYN_TOPOLOGY_MOUNT_PATH"
            )
        await asyncio.sleep(0.5)
    return domains
