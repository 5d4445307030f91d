"""The OpenEngine client. All gRPC I/O of the serving path lives here."""
