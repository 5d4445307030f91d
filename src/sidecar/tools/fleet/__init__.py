"""The commands that talk to running workers: `status`, `cordon` and `uncordon`."""
