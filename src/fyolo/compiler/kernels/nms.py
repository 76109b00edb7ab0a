"""Per-class non-maximum suppression. Candidates are popped from a heap, so only those that are needed get sorted."""

from contextlib import nullcontext

from fyolo.compiler.ir import BOOL, F32, I32, INDEX, U64, Function, Index, Value, Variable
from fyolo.compiler.kernels.decode import BOX, Candidates
from fyolo.compiler.vector_ops import extract_lanes

#: A result is its box, its score, its class, and the index of the previous result of that class, or -1.
RESULT_WORDS = 7
_SCORE, _CLASS, _PREVIOUS = 16, 20, 24


def emit_nms(
    candidates: Candidates, iou: Value | None, max_det: Value, results: Value, last_result: Value, class_count: int
) -> Value:
    """Write up to `max_det` results by descending score, and return their count.

    If `iou` is None, nothing is suppressed. `last_result` is scratch memory for one integer per class.
    """
    f, heap, heap_size = results.function, candidates.keys, candidates.count
    for class_id in f.for_range(class_count):
        last_result.store(f.coerce_operand(-1, I32), class_id * I32.bytes)
    parents = heap_size.get() >> 1
    for n in f.for_range(parents):
        parent = parents - n - 1
        _sift_down(heap, heap_size.get(), parent, heap.load(U64, parent * U64.bytes))

    result_count = Variable(f.coerce_operand(0, INDEX))
    with f.while_loop(lambda: (heap_size.get() > 0) & (result_count.get() < max_det)):
        box, score, class_id = candidates.decode_key(heap.load(U64))
        heap_size.set(heap_size.get() - 1)
        _sift_down(heap, heap_size.get(), 0, heap.load(U64, heap_size.get() * U64.bytes))
        slot = last_result + class_id.cast_to(INDEX) * I32.bytes
        with nullcontext() if iou is None else f.if_then(_survives_suppression(f, box, iou, results, slot.load(I32))):
            result = results + result_count.get() * (RESULT_WORDS * 4)
            for value, offset in ((box, 0), (score, _SCORE), (class_id, _CLASS), (slot.load(I32), _PREVIOUS)):
                result.store(value, offset)
            slot.store(result_count.get().cast_to(I32))
            result_count.set(result_count.get() + 1)
    return result_count.get()


def _survives_suppression(f: Function, box: Value, iou: Value, results: Value, last_result: Value) -> Value:
    previous, survives = Variable(last_result), Variable(f.coerce_operand(1, BOOL))
    with f.while_loop(lambda: (previous.get() >= 0) & survives.get()):
        result = results + previous.get().cast_to(INDEX) * (RESULT_WORDS * 4)
        other = result.load(BOX)
        intersection = _compute_area(f.maximum(box, other).shuffle([0, 1, 6, 7], f.minimum(box, other)))
        survives.set(
            intersection <= iou * f.maximum(_compute_area(box) + _compute_area(other) - intersection, intersection)
        )
        previous.set(result.load(I32, _PREVIOUS))
    return survives.get()


def _compute_area(box: Value) -> Value:
    size = box.function.maximum(
        extract_lanes(box, 2, 2) - extract_lanes(box, 0, 2), box.function.coerce_operand(0, F32.with_lanes(2))
    )
    return extract_lanes(size, 0, 1) * extract_lanes(size, 1, 1)


def _sift_down(heap: Value, size: Value, start: Index, key: Value) -> None:
    """Insert `key` at index `start` of the max-heap, and move it down until the heap property holds."""
    f = heap.function
    hole, is_sifting = Variable(f.coerce_operand(start, INDEX)), Variable(f.coerce_operand(1, BOOL))
    with f.while_loop(lambda: is_sifting.get() & (hole.get() * 2 + 1 < size)):
        left = hole.get() * 2 + 1
        right = f.minimum(left + 1, size - 1)
        child = f.select(heap.load(U64, left * U64.bytes) < heap.load(U64, right * U64.bytes), right, left)
        larger = heap.load(U64, child * U64.bytes)
        is_sifting.set(key < larger)
        with f.if_then(is_sifting.get()):
            heap.store(larger, hole.get() * U64.bytes)
            hole.set(child)
    heap.store(key, hole.get() * U64.bytes)
