"""The session in a handoff: how a prefill writes it, and how a decode reads it."""

import base64
import hashlib
import json
import secrets

from sidecar.fake_engine.options import EngineOptions
from sidecar.fake_engine.spec import Sample, Spec
from sidecar.openengine.v1 import kv_pb2


def content_digest(spec: Spec, options: EngineOptions) -> str:
    """Stands in for the tensors: a claim must be for the same tokens and media. The C++
    transceiver can look the blocks up in the prefix cache, so it needs the same salt too."""
    salt = spec.salt if options.transceiver == "cpp" else ""
    return hashlib.sha256(json.dumps([spec.prompt, salt, spec.media]).encode()).hexdigest()


def new_session(
    options: EngineOptions, number: int, port: int, rank: int, first: Sample
) -> kv_pb2.KvSessionRef:
    session = kv_pb2.KvSessionRef(session_id=str(number), transfer_backend="NIXL", dp_rank=rank)
    attributes = session.attributes_struct
    attributes.update({"first_gen_tokens": [first.token], "ctx_dp_rank": rank})
    if options.version == "1.4":
        session.session_id = attributes["disagg_request_id"] = str(secrets.randbits(63))
    address = f"tcp://127.0.0.1:{port}"
    if options.transceiver == "cpp":
        attributes["opaque_state"] = base64.b64encode(address.encode()).decode()
    else:
        attributes["ctx_info_endpoint"] = address
        session.endpoints.add(host="127.0.0.1", port=port, protocol="tcp")
    if first.logprob is not None:
        entries = [[token, value, at] for at, (token, value) in enumerate(first.candidates, 1)]
        if entries and first.token not in dict(first.candidates):
            entries.append([first.token, first.logprob, first.rank])
        attributes["first_gen_log_probs"] = [entries or first.logprob]
    return session


def prefill_port(session: kv_pb2.KvSessionRef) -> int:
    """Only the port is read: fake engines find each other on loopback alone."""
    if session.endpoints:
        return session.endpoints[0].port
    address = base64.b64decode(session.attributes_struct.fields["opaque_state"].string_value)
    return int(address.rpartition(b":")[2])


def first_sample(session: kv_pb2.KvSessionRef, spec: Spec) -> Sample:
    attributes = session.attributes_struct.fields
    token = int(attributes["first_gen_tokens"].list_value.values[0].number_value)
    if spec.output_top_n is None or "first_gen_log_probs" not in attributes:
        return Sample(token)
    entry = attributes["first_gen_log_probs"].list_value.values[0]
    if not entry.HasField("list_value"):
        return Sample(token, entry.number_value)
    rows = [
        [cell.number_value for cell in row.list_value.values] for row in entry.list_value.values
    ]
    logprob, rank = next((value, int(at)) for which, value, at in rows if which == token)
    candidates = [(int(which), value) for which, value, _ in rows[: spec.output_top_n]]
    return Sample(token, logprob, rank, candidates)
