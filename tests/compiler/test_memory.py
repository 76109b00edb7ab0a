from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from fyolo.compiler.layout import ALIGNMENT
from fyolo.compiler.memory import AlignedBuffer, Buffer, assign_offsets

buffers = st.builds(
    lambda size, first, lifetime: Buffer("workspace", size, first=first, last=first + lifetime),
    st.integers(0, 5000),
    st.integers(0, 8),
    st.integers(0, 4),
)


@given(st.lists(st.lists(buffers, max_size=20), max_size=3))
def test_buffers_share_bytes_only_within_a_pool_and_at_different_times(pools):
    size = assign_offsets(pools)
    placed = [(pool_index, buffer) for pool_index, pool in enumerate(pools) for buffer in pool]
    assert all(buffer.offset % ALIGNMENT == 0 and 0 <= buffer.offset <= size - buffer.size for _, buffer in placed)
    for (pool, a), (other_pool, b) in combinations(placed, 2):
        if max(a.offset, b.offset) < min(a.offset + a.size, b.offset + b.size):
            assert pool == other_pool and (a.last < b.first or b.last < a.first)


def test_sequential_layers_need_the_memory_of_two():
    def get_workspace_bytes(layers):
        return assign_offsets([[Buffer("workspace", 1 << 20, first=n, last=n + 1) for n in range(layers)]])

    assert get_workspace_bytes(50) == get_workspace_bytes(2) < 2.1 * (1 << 20)


@given(st.integers(1, 1000))
def test_aligned_buffers_are_zeroed_and_cache_line_aligned(size):
    buffer = AlignedBuffer(size)
    assert buffer.address == buffer.bytes.ctypes.data and buffer.address % ALIGNMENT == 0
    assert buffer.bytes.tobytes() == bytes(size)
