"""Generate responses as they come off the wire."""

from hypothesis import strategies as st

from sidecar.openengine.v1 import generation_pb2 as pb


def message(**fields):
    return pb.GenerateResponse(request_id="id", **fields).SerializeToString()


def tokens(*ids, index=0):
    infos = [pb.TokenInfo(token_id=token, logprob=-token / 8) for token in ids]
    return message(token=pb.TokenOutput(output_index=index, tokens=infos))


def finished(reason=pb.FINISH_REASON_STOP, index=0, usage=None):
    return message(finished=pb.GenerationFinished(output_index=index, reason=reason), usage=usage)


_index = st.sampled_from([0, 0, 1, 2, None])
_token = st.builds(pb.TokenInfo, token_id=st.integers(1, 3), logprob=st.none() | st.floats())
any_message = st.one_of(
    st.builds(tokens, st.integers(1, 3), index=st.integers(0, 1)),
    st.builds(finished, index=st.integers(0, 1)),
    st.builds(finished, st.integers(0, 4), _index),
    st.builds(
        message, token=st.builds(pb.TokenOutput, output_index=_index, tokens=st.lists(_token))
    ),
    st.builds(message, prompt=st.builds(pb.PromptOutput, tokens=st.lists(_token))),
    st.builds(message, error=st.fixed_dictionaries({"code": st.integers(0, 13)})),
    st.just(message(prefill_ready={})),
    st.binary(max_size=8),
)
