import hpack
from hypothesis import given
from hypothesis import strategies as st

from sidecar.openengine.http2 import multiplexer
from sidecar.openengine.http2.multiplexer import HeaderBlocks


@given(
    st.lists(st.sampled_from([b"0", b"3", b"14"]), max_size=20), st.sampled_from([50, 100, 4096])
)
def test_a_block_that_was_seen_before_is_read_by_the_present_table(statuses, table_size):
    encoder, blocks = hpack.Encoder(), HeaderBlocks()
    encoder.header_table_size = table_size
    for status in statuses:
        block = encoder.encode(headers := {b"grpc-status": status})
        assert blocks.feed(multiplexer.HEADERS, multiplexer.END_HEADERS, 1, block) == headers
