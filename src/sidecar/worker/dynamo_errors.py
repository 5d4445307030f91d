"""How a Failure crosses into Dynamo."""

from dynamo.llm import exceptions

from sidecar.translate.errors import Failure, Verdict
from sidecar.worker.egress import Outlet


def hand_over(failure: Failure, outlet: Outlet) -> Exception | None:
    """The exception to raise, or None when the error travels as the stream's last item."""
    verdict, message = failure.verdict, str(failure)
    if verdict is Verdict.OVERLOADED:
        # No exception class gives both the overload status and a retry on another worker.
        error = {"error_type": verdict.dynamo_error, "message": message}
        outlet.put({"_dynamo_annotated": True, "event": "error", "error": error})
        return None
    kind: type[Exception] = getattr(exceptions, verdict.dynamo_error)
    return kind(verdict.http_status, message) if verdict is Verdict.STALLED else kind(message)
