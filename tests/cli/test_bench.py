import pytest
from PIL import Image

from fyolo.bench import latency
from fyolo.bench.timing import Timing
from fyolo.model.builder import GraphBuilder
from fyolo.model.file import save_model
from fyolo.runtime.profiler import LayerTime
from tests.cli.runner import run_cli
from tests.random_models import build_with_heads

g = GraphBuilder()
MODEL = build_with_heads(g, [g.conv(g.conv(0, 8, 3, 2), 16, 3, 2)], (32, 40))


@pytest.fixture(scope="module")
def run_bench(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    save_model(MODEL, path)
    return lambda *arguments: run_cli("bench", "--model", path, *arguments)


def test_the_default_is_the_papers_protocol(run_bench):
    (report,) = run_bench("--json").records
    assert (report["threads"], report["warmup"], report["runs"]) == (1, 5, 100)
    assert (report["frame"]["width"], report["frame"]["height"], report["imgsz"]) == (640, 480, [32, 40])
    (engine,) = report["engines"]
    assert (engine["engine"], list(engine["stages"])) == ("native", ["resize", "network", "decode", "total"])
    assert report["cpu"] and report["target"] in engine["detail"]


def test_each_engine_is_timed(run_bench):
    (report,) = run_bench("--engine", "onnxruntime", "--engine", "native", "--runs", 3, "--json").records
    assert [engine["engine"] for engine in report["engines"]] == ["onnxruntime", "native"]
    timings = [engine["stages"]["network"] for engine in report["engines"]]
    for timing in timings:
        assert 0 < timing["median_ms"] <= timing["p99_ms"]


def test_ratios_compare_each_stage_with_its_fastest_median(run_bench, monkeypatch):
    def time_jobs(jobs, *_):
        medians = {("onnxruntime", "network"): 6.0, ("native", "decode"): 3.0}
        return {
            (detector, stage): Timing(mean_ms=7, median_ms=medians.get((detector.engine.name, stage), 2.0), p99_ms=9)
            for detector, stage in jobs
        }

    monkeypatch.setattr(latency, "time_interleaved", time_jobs)
    (report,) = run_bench("--engine", "onnxruntime", "--engine", "native", "--json").records
    ratios = [[timing["ratio"] for timing in engine["stages"].values()] for engine in report["engines"]]
    assert ratios == [[1, 3, 1, 1], [1, 1, 1.5, 1]]


def test_layer_macs_sum_to_the_total(run_bench):
    (report,) = run_bench("--layers", "--runs", 3, "--json").records
    assert sum(layer["macs"] for layer in report["layers"]) == report["macs"] == MODEL.macs


def test_share_of_peak_for_known_layer_times(run_bench, monkeypatch):
    layers = [LayerTime("fast", 8_000_000, 0.001), LayerTime("slow", 3_000_000, 0.003), LayerTime("copy", 0, 0)]
    monkeypatch.setattr(latency, "profile_layers", lambda *_: layers)
    monkeypatch.setattr(latency, "measure_peak_macs_per_second", lambda *_: 10e9)
    (report,) = run_bench("--layers", "--runs", 1, "--json").records
    assert [layer["share_of_peak"] for layer in report["layers"]] == pytest.approx([0.8, 0.1, 0])
    rows = [line.split() for line in run_bench("--layers", "--runs", 1).stdout.splitlines()]
    assert ["slow", "3.00", "3.0000", "75.0%", "10%"] in rows


def test_the_tables_for_a_given_image_and_target(run_bench, tmp_path):
    Image.new("RGB", (90, 70)).save(tmp_path / "a.png")
    result = run_bench("--image", tmp_path / "a.png", "--target", "generic", "--layers", "--runs", 3)
    assert result.exit_code == 0
    for text in "target generic", "90x70", "p99 ms", "1.00x", "GMAC/s", "100.0%":
        assert text in result.stdout
