"""A gRPC client for one call, Generate. Only `link` and `transport` do I/O.

docs/performance.md says why this is not a library.
"""
