"""Slice, concatenate, load and store IR vectors. Lane counts are powers of two."""

from collections.abc import Callable, Iterator, Sequence

from fyolo.compiler.ir import I32, Type, Value


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, divisor: int) -> int:
    return ceil_div(value, divisor) * divisor


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def split_into_powers_of_two(count: int, max_length: int) -> Iterator[tuple[int, int]]:
    """Cover `count` with the fewest powers of two up to `max_length`. Yield the start and length of each."""
    start = 0
    while start < count:
        length = min(max_length, 1 << (count - start).bit_length() - 1)
        yield start, length
        start += length


def reduce_pairwise(values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce `values` in order as a balanced tree, which keeps dependency chains short."""
    middle = len(values) // 2
    return (
        combine(reduce_pairwise(values[:middle], combine), reduce_pairwise(values[middle:], combine))
        if middle
        else values[0]
    )


def extract_lanes(vector: Value, start: int, lanes: int) -> Value:
    return vector.shuffle(range(start, start + lanes))


def pad_lanes(vector: Value, lanes: int) -> Value:
    """Extend `vector` to `lanes` lanes. The new lanes are undefined."""
    return vector.shuffle([lane if lane < vector.type.lanes else -1 for lane in range(lanes)])


def concat_vectors(parts: Sequence[Value]) -> Value:
    """Concatenate `parts`: vectors of one type, whose count is a power of two."""
    return reduce_pairwise(parts, lambda a, b: a.shuffle(range(2 * a.type.lanes), b))


def deinterleave_lanes(a: Value, b: Value) -> tuple[Value, Value]:
    """Return the even lanes and the odd lanes of `a` concatenated with `b`."""
    lanes = 2 * a.type.lanes
    return a.shuffle(range(0, lanes, 2), b), a.shuffle(range(1, lanes, 2), b)


def reduce_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce all lanes of `vector` to a scalar with `combine`."""
    while (half := vector.type.lanes // 2) > 0:
        vector = combine(extract_lanes(vector, 0, half), extract_lanes(vector, half, half))
    return vector


def load_broadcast(pointer: Value, words: int, lanes: int) -> Value:
    """Fill `lanes` 32-bit lanes with copies of the few words at `pointer`."""
    return pointer.load(I32.with_lanes(words)).shuffle([lane % words for lane in range(lanes)])


def load_partial(pointer: Value, type: Type, count: int, fill_value: float = 0) -> Value:
    """Load only the first `count` lanes of a vector of `type`. The other lanes are `fill_value`."""
    if count == type.lanes:
        return pointer.load(type)
    vector = pointer.function.coerce_operand(fill_value, type)
    for start, length in split_into_powers_of_two(count, type.lanes):
        chunk = pad_lanes(pointer.load(type.with_lanes(length), type.with_lanes(start).bytes), type.lanes)
        lanes = [type.lanes + n - start if start <= n < start + length else n for n in range(type.lanes)]
        vector = vector.shuffle(lanes, chunk)
    return vector


def store_lanes(pointer: Value, vector: Value, first: int, count: int) -> None:
    """Store `count` lanes of `vector`, starting at lane `first`. No other memory is accessed."""
    if vector.type.bits == 8 and first % 4 == count % 4 == 0:  # LLVM would move ARM's bytes one at a time
        vector, first, count = vector.bitcast_to(I32), first // 4, count // 4
    for start, length in split_into_powers_of_two(count, vector.type.lanes):
        pointer.store(extract_lanes(vector, first + start, length), vector.type.with_lanes(start).bytes)
