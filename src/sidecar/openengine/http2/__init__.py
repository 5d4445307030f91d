"""A gRPC client for one call, Generate. Only `transport` does I/O.

docs/performance.md says why this is not a library.
"""
