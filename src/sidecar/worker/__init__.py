"""Wires the parts into a worker or a relay-only sidecar, with its settings and probe routes."""
