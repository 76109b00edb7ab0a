"""Format benchmark results as Markdown tables."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.suite.runner import Result
from fyolo.runtime.profiler import measure_peak_macs_per_second

Results = Mapping[str, Result]  # by case

MIN_THREADING_MS = 1.0  # the threading summary includes only models slower than this


def format_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], *notes: str) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n\n".join([f"### {title}", "\n".join(lines), *notes])


def format_summary(ratios: Mapping[str, float], label: str = "Geometric mean") -> str:
    if not ratios:
        return "No case qualifies for a mean."
    worst = min(ratios, key=ratios.__getitem__)
    return f"{label} **{geometric_mean(ratios.values()):.2f}x**; lowest {ratios[worst]:.2f}x ({worst})."


class _Comparison(NamedTuple):
    """A native time against the fastest of some baselines."""

    native_ms: float
    baseline: str
    baseline_ms: float

    @classmethod
    def from_times(cls, native_ms: float, baseline_ms: Mapping[str, float], required_text: str = "") -> _Comparison:
        """Consider only the baselines whose name contains `required_text`."""
        fastest = min((name for name in baseline_ms if required_text in name), key=baseline_ms.__getitem__)
        return cls(native_ms, fastest.partition(" (")[0], baseline_ms[fastest])

    @property
    def speedup(self) -> float:
        return self.baseline_ms / self.native_ms

    def format_cells(self) -> list[str]:
        return [_format_ms(self.native_ms), f"{self.baseline}: {_format_ms(self.baseline_ms)}", f"{self.speedup:.2f}x"]


def _format_comparisons(
    title: str, results: Results, columns: Mapping[tuple[str, str], Callable[[Result], _Comparison]], *notes: str
) -> str:
    """Return a table with three cells for each of `columns`, whose keys are the native and the baseline heading."""
    header = ["Model", "MMAC", *(heading for headings in columns for heading in (*headings, "Speedup"))]
    rows = [[case, f"{result.macs / 1e6:,.0f}"] for case, result in results.items()]
    mean_row, lowest_row = ["Geometric mean", ""], ["Lowest", ""]
    for compare in columns.values():
        comparisons = list(map(compare, results.values()))
        for row, comparison in zip(rows, comparisons, strict=True):
            row += comparison.format_cells()
        speedups = [comparison.speedup for comparison in comparisons]
        mean_row += ["", "", f"**{geometric_mean(speedups):.2f}x**"]
        lowest_row += ["", "", f"{min(speedups):.2f}x"]
    return format_table(title, header, [*rows, mean_row, lowest_row], *notes)


def _compare_network(result: Result, precision: str, required_text: str = "") -> _Comparison:
    return _Comparison.from_times(result.native_ms[precision], result.baseline_ms, required_text)


def _compare_frame(result: Result, precision: str, required_text: str = "") -> _Comparison:
    return _Comparison.from_times(result.native_frame_ms[precision], result.baseline_frame_ms, required_text)


def compare_int8(results: Results, target: str | None = None) -> str:
    """Compare native INT8 with the baselines at any precision."""
    columns = {("fyolo, network", "Fastest baseline"): partial(_compare_network, precision="int8")}
    if all(result.native_frame_ms for result in results.values()):
        columns["fyolo, end to end", "Fastest baseline"] = partial(_compare_frame, precision="int8")
    return _format_comparisons("INT8", results, columns, _describe_peak(results, "int8", target))


def compare_fp32(results: Results) -> str:
    columns = {
        ("fyolo, network", "Fastest baseline"): partial(_compare_network, precision="fp32", required_text="fp32")
    }
    notes = [_describe_peak(results, "fp32", None)]
    if all("int8" in result.native_ms for result in results.values()):
        speedups = {case: result.native_ms["fp32"] / result.native_ms["int8"] for case, result in results.items()}
        notes.append(format_summary(speedups, "The speedup of fyolo's INT8 over its fp32 has a geometric mean of"))
    return _format_comparisons("fp32", results, columns, *notes)


def compare_frames(results: Results) -> str:
    columns = {("fyolo", "Fastest baseline"): partial(_compare_frame, precision="int8")}
    return _format_comparisons("INT8, end to end, against any baseline", results, columns)


def compare_imported(results: Results) -> str:
    imported = _select_imported(results)
    if not any("OpenVINO" in name for result in imported.values() for name in result.baseline_frame_ms):
        return ""
    columns = {
        ("fyolo INT8", "Fastest OpenVINO"): partial(_compare_frame, precision="int8", required_text="OpenVINO"),
        ("fyolo fp32", "Fastest fp32 baseline"): partial(_compare_frame, precision="fp32", required_text="fp32"),
    }
    return _format_comparisons("Imported detectors, end to end", imported, columns)


def list_frame_baselines(results: Results) -> str:
    imported = _select_imported(results)
    labels = list(dict.fromkeys(label for result in imported.values() for label in result.box_counts))

    def format_cell(result: Result, label: str) -> str:
        ms = (result.native_frame_ms | result.baseline_frame_ms).get(label)
        return f"{_format_ms(ms)} ({result.box_counts[label]})" if ms else ""

    rows = [[case, *(format_cell(result, label) for label in labels)] for case, result in imported.items()]
    title = "Every runtime, end to end, ms (boxes)"
    return format_table(title, ["Model", *labels], rows, *_list_exclusions(results)) if rows else ""


def report_overhead(results: Results) -> str:
    rows = (
        [
            case,
            name,
            f"{result.native_ms[name]:.3f}",
            f"{ms:.3f}",
            f"{ms - result.native_ms[name]:.3f}",
            result.box_counts[name],
        ]
        for case, result in results.items()
        for name, ms in result.native_frame_ms.items()
    )
    return format_table(
        "Pre- and postprocessing of a 640x480 frame",
        ["Model", "Precision", "Network ms", "Frame ms", "Added", "Boxes"],
        rows,
    )


def list_baselines(results: Results) -> str:
    labels = sorted({label for result in results.values() for label in result.baseline_ms})
    rows = [
        [case, *(f"{result.baseline_ms[label]:.3f}" if label in result.baseline_ms else "" for label in labels)]
        for case, result in results.items()
    ]
    errors = [max(result.errors.get(label, 0) for result in results.values()) for label in labels]
    setting_counts = [Counter(result.settings.get(label) for result in results.values()) for label in labels]
    rows.append(["Largest error", *(f"{error:.2g}" for error in errors)])
    rows.append(["Most often fastest setting", *(str(counts.most_common(1)[0][0]) for counts in setting_counts)])
    max_native_error = max(
        error for result in results.values() for name, error in result.errors.items() if "fyolo" in name
    )
    return format_table(
        "Every baseline, network only, ms",
        ["Model", *labels],
        rows,
        f"fyolo's largest error: {max_native_error:.2g}.",
        *_list_exclusions(results),
    )


def compare_threads(results: Results) -> str:
    times = {
        f"{case} {precision}": (result.native_ms[precision], result.native_ms[f"{precision} x2"])
        for case, result in results.items()
        for precision in ("fp32", "int8")
    }
    rows = (
        [name, f"{one_thread_ms:.3f}", f"{two_thread_ms:.3f}", f"{one_thread_ms / two_thread_ms:.2f}x"]
        for name, (one_thread_ms, two_thread_ms) in times.items()
    )
    speedups = {
        name: one_thread_ms / two_thread_ms
        for name, (one_thread_ms, two_thread_ms) in times.items()
        if one_thread_ms > MIN_THREADING_MS
    }
    note = format_summary(speedups, f"Where one thread takes over {MIN_THREADING_MS:g} ms: geometric mean")
    return format_table("Network only", ["Model", "One thread, ms", "Two threads, ms", "Ratio"], rows, note)


def _list_exclusions(results: Results) -> list[str]:
    return [f"Excluded on {case}: {line}" for case, result in results.items() for line in result.rejected]


def _select_imported(results: Results) -> Results:
    return {case: result for case, result in results.items() if not result.baseline_ms}


def _describe_peak(results: Results, precision: str, target: str | None) -> str:
    peak = measure_peak_macs_per_second(precision, target)
    fractions = [result.macs / (result.native_ms[precision] / 1e3) / peak for result in results.values()]
    return f"fyolo runs at {min(fractions):.0%} to {max(fractions):.0%} of the core's peak of {peak / 1e9:.0f} GMAC/s."


def _format_ms(ms: float) -> str:
    return f"{ms:.{3 if ms < 1 else 2 if ms < 10 else 1}f}"
