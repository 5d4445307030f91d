"""The fake engine's Generate, held to what TensorRT-LLM's source says."""

from contextlib import asynccontextmanager

import grpc
import pytest

from sidecar.fake_engine import EngineOptions, FakeEngine, Fault, scripted_tokens
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.openengine.v1 import lifecycle_pb2
from sidecar.openengine.v1.openengine_pb2_grpc import ControlStub, InferenceStub
from tests.support.waiting import eventually

A, B, C, D, E = scripted_tokens([10], 5)
RANK = "openengine-target-dp-rank"
INVALID, UNIMPL = "INVALID_ARGUMENT", "UNIMPLEMENTED"


class Client:
    def __init__(self, engine, channel):
        self.engine, self.control = engine, ControlStub(channel)
        self._generate = InferenceStub(channel).Generate

    def start(self, metadata=(), stopping=None, **fields):
        defaults = {"request_id": "id", "model": "any", "token_ids": {"ids": [10]}}
        stopping = {"max_tokens": 5, **(stopping or {})}
        request = pb.GenerateRequest(**{**defaults, **fields}, stopping=stopping)
        return self._generate(request, metadata=metadata)

    async def events(self, **fields):
        return [event async for event in self.start(**fields)]


@asynccontextmanager
async def client_of(channel_options=(), **options):
    async with FakeEngine(EngineOptions(**options)) as engine:
        settings = [("grpc.enable_http_proxy", 0), *channel_options]
        async with grpc.aio.insecure_channel(engine.address, settings) as channel:
            yield Client(engine, channel)


def batches(events):
    return [[info.token_id for info in e.token.tokens] for e in events if e.token.tokens]


def stop_on(*stops, **further):
    conditions = [{"stop_text" if isinstance(s, str) else "stop_token_id": s} for s in stops]
    return {"stopping": {"conditions": conditions, **further}}


@pytest.mark.parametrize(
    ("options", "fields", "code"),
    [
        ({}, {"request_id": ""}, INVALID),
        ({}, {"model": ""}, INVALID),
        ({}, {"token_ids": None}, INVALID),
        ({}, {"sampling": {"temperature": -1}}, INVALID),
        ({}, {"sampling": {"top_k": -1}}, INVALID),
        ({}, {"sampling": {"top_p": 1.5}}, INVALID),
        ({}, {"sampling": {"num_sequences": 0}}, INVALID),
        ({}, {"sampling": {"num_sequences": 2, "min_p": 1}}, INVALID),
        ({}, {"sampling": {"num_sequences": 2}, "metadata": [(RANK, "0")]}, INVALID),
        ({}, stop_on(*range(65)), INVALID),
        ({}, {"stopping": {"conditions": [{}]}}, INVALID),
        (
            {},
            {"response": {"return_output_logprobs": True, "output_candidates": {"top_n": 101}}},
            INVALID,
        ),
        (
            {},
            {"response": {"return_output_logprobs": True, "output_candidates": {"all": {}}}},
            UNIMPL,
        ),
        ({}, {"response": {"prompt_logprob_start": 1}}, UNIMPL),
        ({}, {"guided": {"regex": "a"}}, UNIMPL),
        ({"guided_backend": "xgrammar"}, {"guided": {"choice": {"choices": ["a"]}}}, UNIMPL),
        ({"guided_backend": "xgrammar"}, {"guided": {"regex": "a", "backend": "x"}}, UNIMPL),
        ({"guided_backend": "llguidance"}, {"guided": {"structural_tag": "{}"}}, UNIMPL),
        ({}, {"kv": {"bypass_prefix_cache": True}}, UNIMPL),
        ({}, {"lora_name": "a"}, UNIMPL),
        ({"generation": "1.3"}, {"media": [{"modality": 1, "url": "http://a"}]}, UNIMPL),
        (
            {"modalities": "image"},
            {"media": [{"modality": 1, "data_uri": "data:;base64,!"}]},
            INVALID,
        ),
        ({}, {"extra": {"detokenize": "no"}}, INVALID),
        ({}, {"extra": {"request_type": "generation_only"}}, INVALID),
        ({}, {"kv": {"session": {"session_id": "1"}}}, INVALID),
        ({}, {"metadata": [(RANK, "1")]}, INVALID),
        ({"dp_size": 2}, {"metadata": [(RANK, "1"), (RANK, "1")]}, INVALID),
        ({"generation": "1.3"}, {"metadata": [(RANK, "0")]}, UNIMPL),
        ({"generation": "1.3"}, {"metadata": [("openengine-routing-key", "")]}, INVALID),
        ({}, {"metadata": [("openengine-priority", "1")]}, UNIMPL),
        ({}, {"metadata": [("openengine-other", "1")]}, UNIMPL),
        ({"max_num_tokens": 2}, {"token_ids": {"ids": [10] * 3}}, "INTERNAL"),
        ({"max_seq_len": 1, "single_process": True}, {}, "INTERNAL"),
    ],
)
async def test_rejections(options, fields, code):
    async with client_of(**options) as client:
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await client.start(**fields).read()
        assert caught.value.code().name == code


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"token_ids": {"ids": [1024]}}, "Token ID out of range"),
        ({"token_ids": {"ids": [10] * 4096}}, "maximum context length is"),
        ({"stopping": {"max_tokens": 0}}, "max_tokens"),
        ({"extra": {"request_type": "context_only"}}, "kv_cache_transceiver is disabled"),
    ],
)
async def test_engine_errors(fields, text):
    async with client_of() as client:
        (event,) = await client.events(**fields)
        assert text in event.error.message
        assert event.HasField("usage")


@pytest.mark.parametrize(
    ("forced", "fields", "ids", "match"),
    [
        ([A, 2], {}, [A, 2], {"eos_token_id": 2}),
        ([A, 2], {"stopping": {"max_tokens": 2}}, [A, 2], {"eos_token_id": 2}),
        ([A, 3], {}, [A], {"stop_token_id": 3}),
        ([2], {"stopping": {"min_tokens": 1}}, [A, B, C, D, E], None),
        ([], stop_on(B), [A], {"stop_token_id": B}),
        ([], stop_on(B, include_stop_in_output=True), [A, B], {"stop_token_id": B}),
        ([], stop_on(B, ignore_eos=True), [A, B, C, D, E], None),
        ([], stop_on(E), [A, B, C, D, E], None),
        ([], stop_on(f"w{B} w{C} w{D}"), [A], {"stop_text": f"w{B} w{C} w{D}"}),
        ([A, 555], stop_on("555"), [A, 555], {"stop_text": "555"}),
        ([555] * 5, {**stop_on("555"), "extra": {"detokenize": False}}, [555] * 5, None),
    ],
)
async def test_stop_rules(forced, fields, ids, match):
    async with client_of() as client:
        client.engine.inject(Fault("tokens", tokens=forced))
        *events, last = await client.events(**fields)
        assert [token for batch in batches(events) for token in batch] == ids
        assert last.finished.reason == (pb.FINISH_REASON_STOP if match else pb.FINISH_REASON_LENGTH)
        assert last.finished.stop_match == pb.StopMatch(**match or {})
        assert last.usage.completion_tokens == len(ids)


async def test_holdback_and_stream_interval():
    async with client_of() as client:
        assert batches(await client.events(**stop_on("w1 w2 w3"))) == [[A], [B], [C, D, E]]
    async with client_of(stream_interval=3) as client:
        assert batches(await client.events()) == [[A], [B, C], [D, E]]


async def test_usage_comes_once_and_sums_the_outputs():
    async with client_of() as client:
        events = await client.events(sampling={"num_sequences": 2})
        assert [event.usage.completion_tokens for event in events if event.HasField("usage")] == [
            10
        ]


async def test_an_abort_ends_a_running_request_and_silently_drops_a_queued_one():
    async with client_of(max_batch_size=1, step_ms=5) as client:
        running = client.start(stopping={"max_tokens": 4000})
        await running.read()
        queued = client.start(request_id="queued")
        await eventually(lambda: client.engine.scheduler.queued)
        for request_id in ("queued", "id"):
            reply = await client.control.Abort(lifecycle_pb2.AbortRequest(request_id=request_id))
            assert reply.status == lifecycle_pb2.ABORT_STATUS_ABORTED
        while (event := await running.read()).HasField("token"):
            pass
        assert event.finished.reason == pb.FINISH_REASON_CANCELLED
        with pytest.raises(grpc.aio.AioRpcError, match="ALREADY_EXISTS"):
            await client.events(request_id="queued")
        assert (queued.done(), client.engine.requests[1].tokens_sent) == (False, 0)


async def test_a_consumer_that_stalls_loses_its_request():
    small_window = [("grpc.http2.bdp_probe", 0)]
    async with client_of(small_window, stall_timeout_secs=0.1) as client:
        logprobs = {"return_output_logprobs": True, "output_candidates": {"top_n": 100}}
        call = client.start(stopping={"max_tokens": 4000}, response=logprobs)
        await eventually(lambda: [a.outcome for a in client.engine.requests] == ["stalled"])
        assert client.engine.open_requests == 0
        error = [event async for event in call][-1].error
        assert (error.message, error.retryable) == ("response consumer stalled", True)


@pytest.mark.parametrize(("generation", "last"), [("1.3", "token"), ("1.4", "error")])
async def test_a_stop_in_decoded_text_ends_the_call_and_not_the_executor(generation, last):
    async with client_of(generation=generation, step_ms=1) as client:
        stops = stop_on(str(B), max_tokens=50)
        events = await client.events(sampling={"num_sequences": 2}, **stops)
        assert events[-1].WhichOneof("event") == last
        assert sum(event.HasField("finished") for event in events) == 1
        scheduler = client.engine.scheduler
        await eventually(lambda: not scheduler.running)
        assert scheduler.generated_tokens > 50


async def test_a_stop_sequence_can_begin_in_the_prompt():
    async with client_of() as client:
        events = await client.events(**stop_on(f"w10 w{A}"))
        assert (batches(events), events[-1].finished.stop_match.stop_text) == ([], f"w10 w{A}")


async def test_prompt_logprobs_of_a_cached_prefix_are_shifted_and_short():
    async with client_of(tokens_per_block=4) as client:
        asked = {"token_ids": {"ids": range(16, 23)}, "response": {"return_prompt_logprobs": True}}
        cold, warm = [(await client.events(**asked))[0].prompt.tokens for _ in range(2)]
        assert [token.token_id for token in warm] == list(range(16, 23))
        assert [token.logprob for token in warm[1:3]] == [token.logprob for token in cold[5:]]
        assert not any(token.HasField("logprob") for token in warm[3:])


async def test_speculative_decoding_gives_the_same_tokens_in_fewer_steps():
    async with client_of(draft_tokens=2) as client:
        assert batches(await client.events()) == [[A], [B, C, D], [E]]


async def test_a_prompt_that_the_pool_can_never_hold():
    async with client_of(kv_blocks=1) as client:
        (event,) = await client.events(token_ids={"ids": [10] * 33})
        assert "The prompt of 33 tokens needs" in event.error.message


async def test_the_engines_own_probe_kills_an_attention_dp_rank():
    async with client_of(dp_size=2) as client:
        await client.control.Health(lifecycle_pb2.HealthRequest(include_inference_probe=True))
        assert client.engine.scheduler.crashed.is_set()


async def test_the_count_of_tokens_leaves_out_a_sidecars_own_requests():
    async with client_of() as client:
        for request_id in ("health-1", "id", "check-1"):
            assert batches(await client.events(request_id=request_id))
        assert client.engine.scheduler.generated_tokens == 5
