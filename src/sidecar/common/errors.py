"""The root of the exceptions that the sidecar raises on purpose."""


class SidecarError(Exception):
    """An outcome that we foresaw. Any other exception is a bug."""
