"""`up`, which starts a whole stack on one host, and the config that it writes for an engine."""
