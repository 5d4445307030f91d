"""Flags and variables for the programs that tests start."""

import os


def flags(**options):
    named = {"--" + name.replace("_", "-"): value for name, value in options.items()}
    return [flag if value is True else f"{flag}={value}" for flag, value in named.items()]


def chosen_transport():
    """`make test-grpcio` runs the whole suite on the other transport."""
    return {name: os.environ[name] for name in {"DYN_SIDECAR_GRPC_TRANSPORT"} & set(os.environ)}
