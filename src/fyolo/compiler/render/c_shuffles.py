"""Lower arbitrary byte shuffles to steps that GCC compiles to single instructions.

GCC does not exploit undefined lanes, and moves bytes one at a time where it finds no instruction.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fyolo.compiler.ir import F32, U8, U32, Type, Value
from fyolo.compiler.vector_ops import reduce_pairwise

BLOCK_BYTES = 16  # byte shuffles are cheap only within a block of this size
_WORD_BYTES = 4


class Byte(NamedTuple):
    """A byte of a register whose content repeats every `period` bytes."""

    register: Value
    offset: int
    period: int

    def find_nearest_offset(self, position: int) -> int:
        """Return the offset of the copy of this byte that is closest to `position`."""
        return position - position % self.period + self.offset % self.period


Bytes = Sequence[Byte | None]  # None is an undefined byte
ShuffleIndices = Sequence[int]  # indices into two concatenated registers; -1 is undefined


def get_register_bytes(register: Value, period: int = 0) -> list[Byte]:
    return [Byte(register, offset, period or register.type.bytes) for offset in range(register.type.bytes)]


def gather_bytes(required_bytes: Bytes, words_only: bool) -> Value:
    """Return a register that contains `required_bytes`.

    `words_only` is for a CPU that may have no instruction to shuffle units smaller than 32 bits.
    """
    width, sources = len(required_bytes), list(dict.fromkeys(byte.register for byte in required_bytes if byte))

    def filter_by_source(registers: Sequence[Value]) -> Bytes:
        return [byte if byte and byte.register in registers else None for byte in required_bytes]

    if len(sources) > 2:
        halves = sources[: len(sources) // 2], sources[len(sources) // 2 :]
        first, second = (get_register_bytes(gather_bytes(filter_by_source(half), words_only)) for half in halves)
        merged = [
            byte and (first if byte.register in halves[0] else second)[offset]
            for offset, byte in enumerate(required_bytes)
        ]
        return gather_bytes(merged, words_only)
    if len(sources) == 2 and len(others := [source for source in sources if source.literal != 0]) == 1:
        return _mask_bytes(
            gather_bytes(filter_by_source(others), words_only), [bool(byte) for byte in filter_by_source(others)]
        )

    a, b = sources[0], sources[-1]
    indices: ShuffleIndices = [
        byte.find_nearest_offset(n) + width * sources.index(byte.register) if byte else -1
        for n, byte in enumerate(required_bytes)
    ]
    if not _coarsen_indices(indices, _WORD_BYTES):
        if words_only and not _match_zip_pattern(_widen_indices(indices), width, a is b):
            return _shuffle_by_shifting(a, b, indices)
        is_within_blocks = all(
            index < 0 or index % width // BLOCK_BYTES == offset // BLOCK_BYTES for offset, index in enumerate(indices)
        )
        if not is_within_blocks and (steps := _split_words_then_bytes(indices) or _split_bytes_then_pairs(indices)):
            a = b = _emit_shuffle(a, b, steps[0])
            indices = steps[1]
    return _emit_shuffle(a, b, indices)


def _emit_shuffle(a: Value, b: Value, indices: ShuffleIndices) -> Value:
    if _matches_pattern(indices, range(len(indices))):
        return a
    lanes = _widen_indices(indices)
    count, size = len(lanes), len(indices) // len(lanes)
    first_block = lanes[: BLOCK_BYTES // size]
    repeated = [
        lane + offset if lane >= 0 else -1 for offset in range(0, count, len(first_block)) for lane in first_block
    ]
    if all(lane < 0 or lane % count < len(first_block) for lane in first_block) and _matches_pattern(lanes, repeated):
        lanes = repeated  # x86 has short instructions that apply one pattern to every block
    selected = _match_zip_pattern(lanes, len(indices), a is b) or [
        n if lane < 0 else lane for n, lane in enumerate(lanes)
    ]
    element = F32 if size == _WORD_BYTES and a.type.kind == "float" else Type("uint", 8 * size)
    sources = [source.bitcast_to(element) for source in dict.fromkeys((a, b))]
    return a.function.emit_value("shuffle", element.with_lanes(count), *sources, detail=selected)


def _matches_pattern(indices: ShuffleIndices, pattern: ShuffleIndices) -> bool:
    return all(index in (-1, other) for index, other in zip(indices, pattern, strict=True))


def _widen_indices(indices: ShuffleIndices) -> ShuffleIndices:
    """Return the same shuffle as `indices`, in the widest lanes that can express it."""
    return next(filter(None, (_coarsen_indices(indices, size) for size in (8, 4, 2))), indices)


def _coarsen_indices(indices: ShuffleIndices, size: int) -> ShuffleIndices | None:
    lanes = []
    for start in range(0, len(indices), size):
        origins = {index - n for n, index in enumerate(indices[start : start + size]) if index >= 0}
        if len(origins) > 1 or any(origin % size for origin in origins):
            return None
        lanes.append(origins.pop() // size if origins else -1)
    return lanes


def _match_zip_pattern(lanes: ShuffleIndices, width: int, single_source: bool) -> ShuffleIndices | None:
    """Return the zip or unzip pattern that matches `lanes`, or None. Every target has instructions for these."""
    count, block, second = len(lanes), len(lanes) * BLOCK_BYTES // width, 0 if single_source else len(lanes)

    def iter_patterns() -> Iterator[ShuffleIndices]:
        for half in (0, block // 2):
            yield [n - n % block + half + n % block // 2 + n % 2 * second for n in range(count)]
        for odd in (0, 1) if width == BLOCK_BYTES else ():
            yield [(2 * n + odd) % (count + second) for n in range(count)]

    return next((pattern for pattern in iter_patterns() if _matches_pattern(lanes, pattern)), None)


def _split_words_then_bytes(indices: ShuffleIndices) -> tuple[ShuffleIndices, ShuffleIndices] | None:
    """Split a cross-block byte shuffle into a word shuffle across blocks and a byte shuffle within them."""
    words: list[int] = []
    within: list[int] = []
    for start in range(0, len(indices), BLOCK_BYTES):
        block = indices[start : start + BLOCK_BYTES]
        needed = sorted({index // _WORD_BYTES for index in block if index >= 0})
        if len(needed) > BLOCK_BYTES // _WORD_BYTES:
            return None
        words += ([word * _WORD_BYTES + n for word in needed for n in range(_WORD_BYTES)] + [-1] * BLOCK_BYTES)[
            :BLOCK_BYTES
        ]
        within += [
            start + needed.index(index // _WORD_BYTES) * _WORD_BYTES + index % _WORD_BYTES if index >= 0 else -1
            for index in block
        ]
    return words, within


def _split_bytes_then_pairs(indices: ShuffleIndices) -> tuple[ShuffleIndices, ShuffleIndices] | None:
    """Split a shuffle in the reverse order, for AVX-512: pair up the bytes within each block, then move the pairs."""
    if len(indices) < 64 or max(indices) >= len(indices):
        return None
    blocks: list[list[int]] = [[] for _ in range(0, len(indices), BLOCK_BYTES)]
    pairs: list[int] = []
    for pair in zip(indices[::2], indices[1::2], strict=True):
        block_index = max(pair) // BLOCK_BYTES
        if block_index < 0:
            pairs += pair
        elif 0 <= min(pair) < block_index * BLOCK_BYTES or len(blocks[block_index]) == BLOCK_BYTES:
            return None
        else:
            pairs += [block_index * BLOCK_BYTES + len(blocks[block_index]) + n for n in (0, 1)]
            blocks[block_index] += pair
    return [index for block in blocks for index in (block + [-1] * BLOCK_BYTES)[:BLOCK_BYTES]], pairs


def _shuffle_by_shifting(a: Value, b: Value, indices: ShuffleIndices) -> Value:
    """Move the bytes that shift equally far within their words together: a word shuffle, a mask and a shift."""
    groups: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    sources: dict[tuple[int, int], list[int]] = defaultdict(list)
    for offset, index in enumerate(indices):
        if index >= 0:
            shift = offset % _WORD_BYTES - index % _WORD_BYTES
            source_words = sources[offset // _WORD_BYTES, shift]  # a shuffle moves only one word to each position
            source_words += [index // _WORD_BYTES] * (index // _WORD_BYTES not in source_words)
            groups[shift, source_words.index(index // _WORD_BYTES)][offset - shift] = index
    terms = []
    for (shift, _), group in groups.items():
        words = _emit_shuffle(a, b, [group.get(offset, -1) for offset in range(len(indices))])
        words = _mask_bytes(words, [offset in group for offset in range(len(indices))]).bitcast_to(U32)
        terms.append(words << 8 * shift if shift > 0 else words >> -8 * shift)
    return reduce_pairwise(terms, operator.or_)


def _mask_bytes(register: Value, kept: Sequence[bool]) -> Value:
    return register.bitcast_to(U8) & register.function.emit_value(
        "constant", U8.with_lanes(len(kept)), detail=[255 * k for k in kept]
    )
