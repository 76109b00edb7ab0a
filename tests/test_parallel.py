import itertools
import threading

import pytest

from fyolo.parallel import PREFETCH_COUNT, ordered_map


def test_results_are_ordered_when_a_later_item_finishes_first():
    second_done = threading.Event()

    def negate(item):
        if item == 0:
            assert second_done.wait(30)
        second_done.set()
        return -item

    assert list(ordered_map(negate, range(20), workers=2)) == [-item for item in range(20)]


def test_prefetch_is_bounded_and_close_joins_the_threads():
    source, thread_count = itertools.count(), threading.active_count()
    results = ordered_map(str, source, workers=3)
    assert list(itertools.islice(results, 10)) == list("0123456789")
    results.close()
    assert next(source) <= 10 + PREFETCH_COUNT * 3
    assert threading.active_count() == thread_count


def test_an_error_is_raised_at_the_index_of_its_item():
    results = ordered_map(lambda item: 1 / item, [1, 2, 0, 4])
    assert [next(results), next(results)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(results)
