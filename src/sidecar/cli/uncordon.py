"""`trtllm-sidecar uncordon`."""

from sidecar.cli import cordon


def main(argv: list[str]) -> int:
    return cordon.main(argv, "uncordon")
