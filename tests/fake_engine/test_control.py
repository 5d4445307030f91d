import grpc
import grpc_testing
import pytest
from google.protobuf.message_factory import GetMessageClass

from sidecar.fake_engine import EngineOptions, FakeEngine
from sidecar.openengine.v1 import lifecycle_pb2, lora_pb2, openengine_pb2
from sidecar.openengine.v1.openengine_pb2_grpc import ControlStub

CONTROL = openengine_pb2.DESCRIPTOR.services_by_name["Control"]


def invoke(name, request=None, **options):
    servicer = FakeEngine(EngineOptions(**options)).control
    server = grpc_testing.server_from_dictionary(
        {CONTROL: servicer}, grpc_testing.strict_real_time()
    )
    method = CONTROL.methods_by_name[name]
    message = GetMessageClass(method.input_type)(**request or {})
    reply, _, code, _ = server.invoke_unary_unary(method, (), message, None).termination()
    return reply if code is grpc.StatusCode.OK else code.name


def test_server_info_differs_by_generation():
    old, new = (invoke("GetServerInfo", generation=g, dp_size=2) for g in ("1.3", "1.4"))
    assert (old.parallelism.HasField("data_parallel_size"), len(old.extra)) == (False, 0)
    assert new.parallelism.data_parallel_size == 2
    assert new.extra["trtllm_supports_dp_rank_targeting"] is True
    assert not new.capacity.HasField("total_kv_blocks")
    assert (new.engine_role, new.schema_revision, new.HasField("kv_connector")) == (0, 1, False)
    assert old.instance_id != new.instance_id


def test_model_info_ignores_the_name_and_may_lack_a_window():
    info = invoke("GetModelInfo", {"model": "other"}, served_model_name="mine", max_seq_len=0)
    assert (info.model_id, info.HasField("max_context_length")) == ("mine", False)
    assert (info.generation.HasField("supports_priority"), info.supports_lora) == (True, False)
    assert not info.generation.guided_decoding.supported


def test_load_has_no_block_counts_by_default():
    load = invoke("GetLoad")
    assert (load.HasField("running_requests"), load.HasField("used_kv_blocks")) == (True, False)


def test_abort_targets():
    reply = invoke("Abort", {"request_id": "unknown"})
    assert (reply.status, reply.message) == (lifecycle_pb2.ABORT_STATUS_ALREADY_FINISHED, "unknown")
    assert invoke("Abort", {"kv_session": {}}) == "UNIMPLEMENTED"
    assert invoke("Abort") == "INVALID_ARGUMENT"


def test_event_sources_by_generation():
    assert invoke("GetKvEventSources", generation="1.3") == "UNIMPLEMENTED"
    assert not invoke("GetKvEventSources").sources


def test_the_cpu_source_cannot_claim_what_it_does_not_do():
    with pytest.raises(ValueError, match="only with xgrammar"):
        EngineOptions(source="cpu", guided_backend="llguidance")


async def test_health_before_and_after_a_fatal_error():
    async with (
        FakeEngine() as engine,
        grpc.aio.insecure_channel(engine.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        control = ControlStub(channel)

        async def states():
            reply = await control.Health(lifecycle_pb2.HealthRequest(include_inference_probe=True))
            return [check.state for check in reply.checks]

        ready = lifecycle_pb2.HEALTH_STATE_READY
        assert await states() == [ready] * 3
        engine.scheduler.crash("boom")
        failing = [lifecycle_pb2.HEALTH_STATE_NOT_READY, lifecycle_pb2.HEALTH_STATE_DEGRADED]
        assert await states() == [ready, *failing]
        with pytest.raises(grpc.aio.AioRpcError, match="UNIMPLEMENTED"):
            await control.ListLoras(lora_pb2.ListLorasRequest())
