import pytest

from fyolo.study.recommendation import collect_points, compute_relative_latency, find_pareto_front, recommend_model
from tests.study.factories import get_cells, make_results

ROWS = ("a", "native", 5, 30), ("b", "native", 45, 55), ("dominated", "native", 46, 50), ("c", "native", 80, 70)


def get_recommendation(*rows, **plan):
    results = make_results(*rows, **plan)
    recommendation = recommend_model(get_cells(results), results.plan)
    return recommendation.headline, " ".join(recommendation.reasons)


def get_front(*rows):
    points = find_pareto_front(collect_points(get_cells(make_results(*rows)), "map50_all_point"))
    return [(point.cell.architecture, point.cell.runtime.engine) for point in points]


def test_pareto_front_excludes_dominated_points():
    assert [name for name, _ in get_front(*ROWS, ("equal", "native", 6, 30), ("worse", "native", 5, 20))] == [*"abc"]


def test_pareto_front_ignores_rounding_differences_between_runtimes():
    rows = ("a", "native", 5, 30), ("a", "litert", 9, 30.1), ("a", "openvino", 20, 34)
    assert get_front(*rows) == [("a", "native"), ("a", "openvino")]


@pytest.mark.parametrize(
    ("score", "differences"), [(30.5, [0.004, 0.006]), (42, [-0.1, 0.3])], ids=["significant", "large"]
)
def test_slower_runtime_is_selected_if_the_difference_is_significant_or_large(score, differences):
    results = make_results(("a", "native", 5, 30), ("a", "litert", 9, score))
    faster, slower = (scores["map50_all_point"] for scores in results.training_results["a-224"].scores.values())
    faster.resampled, slower.resampled = [0.3, 0.3], [0.3 + difference for difference in differences]
    assert recommend_model(get_cells(results), results.plan).selected.cell.runtime.engine == "litert"


@pytest.mark.parametrize(("budget", "name"), [(5, "a"), (44, "a"), (50, "b"), (80, "c")])
def test_most_accurate_model_within_budget_is_recommended(budget, name):
    headline, reasons = get_recommendation(*ROWS, budget_ms=budget)
    assert headline == f"Use {name} at 224 on native fp32."
    assert ("Above the budget, the most accurate is c" in reasons) == (name != "c")
    assert ("Its p99 latency" in reasons) == (budget != 44)


def test_no_model_is_within_budget():
    headline, reasons = get_recommendation(*ROWS, budget_ms=1)
    assert headline == "No scored model runs within 1 ms." and "The fastest is a at 224" in reasons


@pytest.mark.parametrize(("score", "is_tied"), [(54.5, True), (52, False)])
def test_paired_difference_is_significant_despite_overlapping_intervals(score, is_tied):
    _, reasons = get_recommendation(*ROWS, ("candidate", "native", 20, score))
    assert ("not significantly more accurate than the faster candidate" in reasons) == is_tied


def test_a_model_without_a_score_is_never_recommended():
    assert "no score or no latency: 1." in get_recommendation(*ROWS, ("new", "native", 1, None))[1]
    assert (
        get_recommendation(("a", "native", 5, None), ("b", "native", 60, None))[0]
        == "Models that run within 50 ms: 1 of 2."
    )


def test_a_timing_from_before_training_is_not_paired_with_a_score():
    results = make_results(("a", "native", 5, 30))
    results.machines[0].timed["a-224"].trained = False
    assert [(cell.latency, cell.note) for cell in get_cells(results)] == [(None, "Not timed since it was trained.")]


def test_relative_latency_excludes_models_that_failed_on_any_runtime():
    ms = {"a": (1, 2), "b": (10, 80), "c": (900, "Out of memory.")}
    rows = ((name, *cell, None) for name in ms for cell in zip(("native", "litert"), ms[name], strict=True))
    ratios, model_count = compute_relative_latency(get_cells(make_results(*rows)))
    assert (list(ratios.values()), model_count) == (pytest.approx([1, 4]), 2)
