"""A gRPC client for one call, Generate. Only `link` and `transport` do I/O.

We have our own because grpcio takes 2.7 times the Rust sidecar's CPU, and libcurl 1.8 times. It has
no TLS and no compression.
"""
