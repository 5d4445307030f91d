"""What every package may use. It imports none of them."""

from sidecar.common.errors import SidecarError
from sidecar.common.role import Role
from sidecar.common.text import printable, worker_name

__all__ = ["Role", "SidecarError", "printable", "worker_name"]
