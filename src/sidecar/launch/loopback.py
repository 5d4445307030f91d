"""What keeps a Dynamo stack on this host, with no etcd or NATS."""

import socket
from pathlib import Path

from sidecar.dynamo_io.servers import ON_LOOPBACK


def loopback_variables(state_folder: Path) -> dict[str, str]:
    return {
        **ON_LOOPBACK,
        "DYN_DISCOVERY_BACKEND": "file",
        "DYN_FILE_KV": str(state_folder),
        "DYN_REQUEST_PLANE": "tcp",
        "DYN_EVENT_PLANE": "zmq",
    }


def why_not_free(port: int, host: str = "127.0.0.1") -> str | None:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except (OSError, TypeError) as error:
        return getattr(error, "strerror", None) or str(error)
    return None


def free_port(preferred: int) -> int:
    if not why_not_free(preferred):
        return preferred
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
