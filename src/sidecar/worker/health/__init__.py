"""Whether we take requests: the state machine, the monitors that feed it, and the shutdown."""
