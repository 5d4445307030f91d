"""The times that many modules share. Any other has its reason where it is defined."""

# The deadline for one small exchange with a neighbour: the engine, etcd, NATS or another sidecar.
# The wait ends on the reply, which a loaded but healthy neighbour gives within a second or two.
REPLY_SECS = 10
# Between two looks at something that cannot tell us when it changes, or two tries at it.
POLL_SECS = 0.5
# The same, where a start or a stop is waiting.
FAST_POLL_SECS = 0.02
# Between two log lines about one long wait.
REMINDER_SECS = 30
