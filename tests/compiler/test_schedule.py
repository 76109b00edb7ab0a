import pytest

from fyolo.compiler import driver
from fyolo.compiler.layout import ALIGNMENT
from fyolo.compiler.schedule import ThreadSchedule, split_range
from fyolo.compiler.targets import TARGETS
from tests.compiler.assertions import set_cache_budgets
from tests.random_models import make_random_model


def count_bytes_written(call):
    """Return the extent of the writes of `call`, from its first address."""
    if call.routine == "fill":
        rows, row_bytes, lines = call.scalars
        return (rows - 1) * row_bytes + lines * ALIGNMENT
    if call.routine == "slide":
        return call.scalars[0] * ALIGNMENT
    output, steps = call.routine.output, call.scalars[1]
    return steps * call.routine.rows * output.row_bytes - output.left


@pytest.mark.parametrize(("target", "threads"), [("sse4", 1), ("avx512", 1), ("neon", 3)])
def test_every_call_writes_inside_its_buffer(target, threads, monkeypatch):
    """Guard pages cannot detect this, because the buffers are adjacent in one workspace."""
    schedules = []
    monkeypatch.setattr(
        driver, "ThreadSchedule", lambda *arguments: schedules.append(ThreadSchedule(*arguments)) or schedules[-1]
    )
    set_cache_budgets(monkeypatch, 0, 1)
    for seed in range(200, 240):
        driver.plan_network(make_random_model(seed), TARGETS[target], "fp32", threads)
    calls = [call for schedule in schedules for call in schedule.calls]
    assert sum(call.routine == "slide" for call in calls) > 100
    for call in calls:
        buffer, offset = call.addresses[0]
        assert 0 <= offset <= buffer.size - count_bytes_written(call), call.stage.layer.label


@pytest.mark.parametrize(("parts", "lengths"), [(1, [7]), (2, [3, 4]), (3, [2, 2, 3]), (9, [1] * 7)])
def test_steps_are_split_evenly_with_no_empty_part(parts, lengths):
    ranges = split_range(range(3, 10), parts)
    assert [len(part) for part in ranges] == lengths
    assert [step for part in ranges for step in part] == list(range(3, 10))
