"""A key for sub-agent affinity that the engine does not share."""

KEY = "k3y-of-the-engine"
AFFINITY = {"dp_size": 4, "conversation_affinity": True}
AS_CHILD = {"agent_context": {"session_id": "child", "parent_session_id": "parent"}}


async def test_a_wrong_key_is_the_operators_error(sim):
    wrong = {"subagent_affinity_auth_key": "wrong"}
    prefill = await sim.worker("prefill", wrong, auth_key=KEY, **AFFINITY)
    await sim.worker("decode")
    error = str((await sim.ask(**AS_CHILD)).error)
    assert (error.startswith("Internal"), "internal_request_auth_key" in error) == (True, True)
    shown = (await prefill.status())["settings"]["subagent_affinity_auth_key"]["value"]
    assert "wrong" not in str(shown)


async def test_an_engine_without_one_gets_no_signature_and_the_operator_is_told(sim):
    prefill = await sim.worker("prefill", {"subagent_affinity_auth_key": KEY}, **AFFINITY)
    await sim.worker("decode")
    assert (await sim.ask(**AS_CHILD)).is_whole
    assert "subagent" not in str(prefill.engine.requests[0].metadata)
    assert "sub-agent affinity is unused" in str((await prefill.status())["warnings"])
