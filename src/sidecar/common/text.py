"""Text for logs and terminals. That of a client or the engine is made safe here."""


def printable(text: object, limit: int = 500) -> str:
    """`text` on one line, with control characters escaped and at most `limit` characters kept."""
    whole = str(text)
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole[:limit])
    return shown if len(whole) <= limit and len(shown) <= limit else f"{shown[:limit]}..."


def worker_name(worker_id: int) -> str:
    """In hexadecimal, as in Dynamo's metric label `worker_id`."""
    return f"{worker_id:x}"
