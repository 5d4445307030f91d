"""Both transports against what HTTP/2 allows a server, and grpcio's seldom does."""

import struct

import h2.events
import pytest
from h2.settings import SettingCodes

from sidecar.openengine import pool as pool_module
from sidecar.openengine.http2 import link
from sidecar.openengine.http2.multiplexer import Multiplexer
from tests.support.calls import Heard, pool_to
from tests.support.waiting import eventually
from tests.support.wire import GRPC_HEADERS, frame, prefixed, scripted_server


def echo(peer, stream_id):
    peer.reply(stream_id, peer.bodies[stream_id][5:1005])
    peer.finish(stream_id)


def in_single_bytes(peer, stream_id):
    peer.reply(stream_id)
    for byte in prefixed(b"one") + prefixed(b"two"):
        peer.h2.send_data(stream_id, bytes([byte]))
        peer.h2.send_data(stream_id, b"")
    peer.finish(stream_id)


def with_continuations(peer, stream_id):
    block = peer.h2.encoder.encode(GRPC_HEADERS)
    peer.write(frame(1, 0, stream_id, block[:1]) + frame(9, 0, stream_id, block[1:4]))
    peer.write(frame(9, 4, stream_id, block[4:]))
    peer.write(frame(0, 0, stream_id, prefixed(b"one") + prefixed(b"two")))
    peer.write(frame(1, 5, stream_id, peer.h2.encoder.encode([("grpc-status", "0")])))


def with_frames_to_ignore(peer, stream_id):
    peer.reply(stream_id, b"one")
    peer.write(frame(0x42, 0xFF, stream_id, b"unknown") + frame(2, 0, stream_id, bytes(5)))
    peer.h2.send_data(stream_id, prefixed(b"two"))
    peer.finish(stream_id)
    peer.write(frame(3, 0, stream_id, bytes(4)) + frame(8, 0, stream_id, struct.pack(">I", 1)))


@pytest.mark.parametrize("script", [in_single_bytes, with_continuations, with_frames_to_ignore])
async def test_framing_makes_no_difference(transport, script):
    async with scripted_server(script) as (address, peers), pool_to(address, transport) as pool:
        for _ in range(2):
            assert await Heard(pool).outcome() == ("OK", [b"one", b"two"])
        assert len(peers) == 1


@pytest.mark.parametrize(
    ("reset_code", "status"),
    [(2, "INTERNAL"), (7, "UNAVAILABLE"), (8, "CANCELLED"), (11, "RESOURCE_EXHAUSTED")],
)
async def test_a_reset_ends_only_its_stream(transport, monkeypatch, reset_code, status):
    monkeypatch.setattr(pool_module, "RESEND_AFTER_SECS", ())

    def script(peer, stream_id):
        if peer.bodies[stream_id].endswith(b"reset"):
            peer.reply(stream_id)
            peer.h2.reset_stream(stream_id, reset_code)
        else:
            echo(peer, stream_id)

    async with scripted_server(script) as (address, _), pool_to(address, transport) as pool:
        doomed, other = Heard(pool, b"reset"), Heard(pool)
        assert (await doomed.status, await other.status) == (status, "OK")


@pytest.mark.parametrize(("http", "status"), [(503, "UNAVAILABLE"), (404, "UNIMPLEMENTED")])
async def test_a_proxys_error_page(transport, http, status):
    def script(peer, stream_id):
        peer.h2.send_headers(stream_id, [(":status", str(http))], end_stream=True)

    async with scripted_server(script) as (address, _), pool_to(address, transport) as pool:
        assert await Heard(pool).outcome() == (status, [])


async def test_a_stream_that_ends_without_a_status_is_no_success(transport):
    def script(peer, stream_id):
        peer.reply(stream_id, b"one")
        peer.h2.end_stream(stream_id)

    async with scripted_server(script) as (address, _), pool_to(address, transport) as pool:
        assert await Heard(pool).status == "UNKNOWN"


@pytest.mark.parametrize("refusal", ["REFUSED_STREAM", "GOAWAY"])
async def test_an_unprocessed_call_is_sent_again(transport, refusal):
    asked = []

    def script(peer, stream_id):
        asked.append(stream_id)
        if len(asked) > 1:
            echo(peer, stream_id)
        elif refusal == "GOAWAY":
            peer.write(frame(7, 0, 0, bytes(8)))
        else:
            peer.h2.reset_stream(stream_id, 7)

    async with scripted_server(script) as (address, peers), pool_to(address, transport) as pool:
        assert await Heard(pool, b"again").outcome() == ("OK", [b"again"])
        assert len(peers) == 1 + (refusal == "GOAWAY")


@pytest.mark.parametrize(("refusals", "status"), [(8, "OK"), (100, "UNAVAILABLE")])
async def test_a_call_outlasts_refusals_up_to_a_limit(transport, monkeypatch, refusals, status):
    monkeypatch.setattr(pool_module, "RESEND_AFTER_SECS", (0.001,) * 6)

    def script(peer, stream_id):
        if len(peer.bodies) > refusals:
            echo(peer, stream_id)
        else:
            peer.h2.reset_stream(stream_id, 7)

    async with scripted_server(script) as (address, _), pool_to(address, transport) as pool:
        assert await Heard(pool).status == status


async def test_a_server_that_keeps_going_away_does_not_hold_up_a_migration(transport, caplog):
    def script(peer, stream_id):
        peer.write(frame(7, 0, 0, bytes(8)))

    async with scripted_server(script) as (address, peers), pool_to(address, transport) as pool:
        assert await Heard(pool).status == "UNAVAILABLE"
        assert sum(len(peer.bodies) for peer in peers) <= 3
        assert "sending it again" not in caplog.text


async def test_a_status_that_only_quotes_a_refusal_is_final(transport):
    def script(peer, stream_id):
        quote = "upstream: Received RST_STREAM with error code 7"
        headers = [*GRPC_HEADERS, ("grpc-status", "14"), ("grpc-message", quote)]
        peer.h2.send_headers(stream_id, headers, end_stream=True)

    async with scripted_server(script) as (address, peers), pool_to(address, transport) as pool:
        assert (await Heard(pool).status, len(peers[0].bodies)) == ("UNAVAILABLE", 1)


async def test_pings_are_answered_and_settings_may_change(transport):
    small = {SettingCodes.INITIAL_WINDOW_SIZE: 100, SettingCodes.HEADER_TABLE_SIZE: 0}
    async with scripted_server(echo) as (address, peers), pool_to(address, transport) as pool:
        assert await Heard(pool, bytes(200_000)).status == "OK"
        (peer,) = peers
        peer.h2.update_settings(small)
        peer.h2.ping(b"12345678")
        peer.write()
        await eventually(lambda: peer.heard(h2.events.PingAckReceived))
        assert peer.heard(h2.events.PingAckReceived)[0].ping_data == b"12345678"
        assert await Heard(pool, bytes(5000)).status == "OK"
        assert list(map(len, peer.bodies.values())) == [200_005, 5005]


# grpcio's client takes no padding and hides its stream ids, so the rest is for ours alone.


async def test_padding_and_priority_are_skipped():
    def script(peer, stream_id):
        block = peer.h2.encoder.encode(GRPC_HEADERS)
        peer.write(frame(1, 0x2C, stream_id, b"\x03" + bytes(5) + block + bytes(3)))
        peer.write(frame(0, 8, stream_id, b"\xff" + prefixed(b"one") + bytes(255)))
        peer.write(frame(1, 5, stream_id, peer.h2.encoder.encode([("grpc-status", "0")])))

    async with scripted_server(script) as (address, _), pool_to(address, "builtin") as pool:
        assert await Heard(pool).outcome() == ("OK", [b"one"])


async def test_a_connection_out_of_stream_ids_is_replaced(monkeypatch):
    monkeypatch.setattr(link, "Multiplexer", lambda: Multiplexer(first_id=2**31 - 5))
    async with scripted_server(echo) as (address, peers), pool_to(address, "builtin") as pool:
        calls = [Heard(pool) for _ in range(7)]
        assert {await heard.status for heard in calls} == {"OK"}
        assert sorted(len(peer.bodies) for peer in peers) == [1, 3, 3]


@pytest.mark.parametrize(
    ("data", "status", "details"),
    [
        (struct.pack(">BI", 0, (64 << 20) + 1), "RESOURCE_EXHAUSTED", "larger than max"),
        (struct.pack(">BI", 1, 0), "INTERNAL", "--grpc-transport grpcio"),
    ],
)
async def test_a_message_is_refused_on_its_prefix_alone(data, status, details):
    def script(peer, stream_id):
        peer.reply(stream_id, b"one")
        peer.h2.send_data(stream_id, data)

    async with scripted_server(script) as (address, peers), pool_to(address, "builtin") as pool:
        heard = Heard(pool)
        assert await heard.outcome() == (status, [b"one"])
        assert details in heard.details
        await eventually(lambda: peers[0].heard(h2.events.StreamReset))


async def test_a_stream_that_ends_inside_a_message_is_no_success():
    def script(peer, stream_id):
        peer.reply(stream_id)
        peer.h2.send_data(stream_id, prefixed(b"whole")[:-1])
        peer.finish(stream_id)

    async with scripted_server(script) as (address, _), pool_to(address, "builtin") as pool:
        assert await Heard(pool).outcome() == ("INTERNAL", [])
