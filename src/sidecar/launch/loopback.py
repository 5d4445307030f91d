"""What keeps a Dynamo stack on this host, with no etcd or NATS."""

import socket
from pathlib import Path


def loopback_variables(state_folder: Path) -> dict[str, str]:
    # Dynamo advertises the machine's outside address unless each of these says otherwise.
    hosts = (
        "DYN_TCP_RPC_HOST",
        "DYN_TCP_RESPONSE_STREAM_HOST",
        "DYN_EVENT_PLANE_HOST",
        "DYN_SYSTEM_HOST",
    )
    return {
        **dict.fromkeys(hosts, "127.0.0.1"),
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
