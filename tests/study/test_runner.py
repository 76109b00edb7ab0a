"""End-to-end tests of `fyolo study`, on tiny search spaces."""

import csv
import itertools
import json
import shutil
import subprocess
import sys

import pytest

import fyolo
from fyolo.model.file import load_model
from fyolo.study import measurement, runner, storage
from tests.cli.runner import run_cli
from tests.model.darknet.factories import YOLO, write_cfg
from tests.training.synthetic_dataset import write_shapes

SMALL_ARCH = "m1 cm=0.25"
TIMING_OPTIONS = "--imgsz", 64, "--runs", 3
TRAINING_OPTIONS = (
    "--arch",
    SMALL_ARCH,
    "--epochs",
    40,
    "--train-threads",
    1,
    "--device",
    "cpu",
    "--engine",
    "native",
    *TIMING_OPTIONS,
)
SCORE_COLUMNS = [
    f"{metric}{suffix}" for metric in ("map50_all_point", "map50_voc07") for suffix in ("", "_low", "_high")
]
# Simulates an embedded device: no extras are installed, and the CPU name differs.
EMBEDDED_DEVICE_SCRIPT = """
import sys
sys.modules |= dict.fromkeys(["torch", "matplotlib", "faster_coco_eval", "onnx", "onnxruntime", "ai_edge_litert"])
import fyolo.bench.latency, fyolo.cli
fyolo.bench.latency.get_cpu_name = lambda: "Atom"
fyolo.cli.main()
"""


def run_study(output_directory, *options, expected_exit_code=0):
    result = run_cli("study", "--out", output_directory, *options)
    assert result.exit_code == expected_exit_code, result.stderr
    return result


def read_rows(output_directory, *columns):
    with (output_directory / "results.csv").open(newline="", encoding="utf-8") as file:
        return [tuple(map(row.__getitem__, columns)) if columns else row for row in csv.DictReader(file)]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"), train=16, val=12)


@pytest.fixture(scope="module")
def finished_study(dataset_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("finished")
    assert (
        "Use m1 cm=0.25 at 64 on native"
        in run_study(output_directory, "--data", dataset_directory, *TRAINING_OPTIONS).stdout
    )
    return output_directory


@pytest.fixture
def study_copy(finished_study, tmp_path):
    return shutil.copytree(finished_study, tmp_path / "copy")


def test_scores_match_val_on_the_saved_model(finished_study, dataset_directory):
    assert read_rows(finished_study, "precision", "weights", "note") == [
        ("fp32", "trained", ""),
        ("int8", "trained", ""),
    ]
    for row in read_rows(finished_study):
        options = "--model", finished_study / row["model"], "--precision", row["precision"]
        [scores] = run_cli("val", "--data", dataset_directory, *options, "--json").records
        for metric in ("map50_all_point", "map50_voc07"):
            assert float(row[metric]) == pytest.approx(scores[metric], abs=1e-4)
            assert float(row[f"{metric}_low"]) < scores[metric] <= float(row[f"{metric}_high"]) + 1e-4
        assert 0 < float(row["median_ms"]) <= float(row["p99_ms"])


def test_a_model_with_inaccurate_int8_runs_in_fp32_by_default(dataset_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("fyolo.quantization.accuracy.MAX_MAP50_DROP", -100)
    run_study(tmp_path, "--data", dataset_directory, *TRAINING_OPTIONS, "--epochs", 1)
    rows = read_rows(tmp_path, "precision", "model", "note")
    defaults = [(fyolo.load(tmp_path / model).engine.detail[-4:], note) for _, model, note in rows]
    assert defaults == [(precision, "") for precision, _, _ in rows] == [("fp32", ""), ("int8", "")]


def test_finished_study_repeats_no_step_even_if_the_dataset_moved(study_copy, dataset_directory, tmp_path):
    before = read_rows(study_copy)
    assert "[1/1]" not in run_study(study_copy, "--data", shutil.copytree(dataset_directory, tmp_path / "moved")).stderr
    assert read_rows(study_copy) == before
    assert "No scored model runs within 1e-06 ms" in run_study(study_copy, "--budget", 1e-6).stdout
    assert read_rows(study_copy, "median_ms", "within_budget") == [(row["median_ms"], "0") for row in before]
    assert run_study(study_copy, "--retime").stderr.count("[1/1]") == 1


def test_added_engine_is_scored_and_interleaved_with_existing_engines(study_copy, monkeypatch):
    timed_groups, benchmark_stages = [], measurement.benchmark_stages
    monkeypatch.setattr(
        measurement,
        "benchmark_stages",
        lambda *arguments: timed_groups.append(arguments[0]) or benchmark_stages(*arguments),
    )
    assert "training" not in run_study(study_copy, "--engine", "native", "--engine", "litert").stderr
    assert [[detector.engine.name for detector in group] for group in timed_groups] == [["native"] * 2 + ["litert"] * 2]
    assert all(map(all, read_rows(study_copy, "median_ms", *SCORE_COLUMNS)))


def test_interruption_before_any_write_does_not_change_results(
    finished_study, dataset_directory, tmp_path, monkeypatch
):
    """Each attempt is interrupted at the first write that no earlier attempt reached."""
    from fyolo.training import checkpoint

    seen = set()

    def make_interrupting_writer(write):
        def interrupt_once(path, content):
            step = path.name, content if path.parent.name == "models" else path.exists()
            if step not in seen:
                seen.add(step)
                raise KeyboardInterrupt
            write(path, content)

        return interrupt_once

    for module in (storage, runner, checkpoint, sys.modules[load_model.__module__]):
        monkeypatch.setattr(module, "write_bytes", make_interrupting_writer(module.write_bytes))
    attempts = (
        run_cli("study", "--out", tmp_path, "--data", dataset_directory, *TRAINING_OPTIONS).exit_code for _ in range(40)
    )
    assert len(list(itertools.takewhile(lambda exit_code: exit_code == 130, attempts))) == len(seen) > 12
    assert (
        read_rows(tmp_path, *SCORE_COLUMNS) == read_rows(finished_study, *SCORE_COLUMNS)
        and read_rows(tmp_path, "note") == [("",)] * 2
    )
    model = read_rows(finished_study)[0]["model"]
    assert (tmp_path / model).read_bytes() == (finished_study / model).read_bytes()


def test_embedded_device_times_a_copy_without_extras_dataset_or_runs(study_copy, finished_study):
    shutil.rmtree(study_copy / "runs")
    (study_copy / "timings/._mac.json").write_bytes(b"\0\xff")
    plan = json.loads((study_copy / "study.json").read_text())
    plan["data"]["path"] = str(study_copy / "missing")
    (study_copy / "study.json").write_text(json.dumps(plan))
    assert "add --time-only" in run_study(study_copy, expected_exit_code=1).stderr

    options = "--out", study_copy, "--time-only", "--runs", "3", "--engine", "native", "--engine", "onnxruntime"
    process = subprocess.run(
        [sys.executable, "-c", EMBEDDED_DEVICE_SCRIPT, "study", *options], capture_output=True, text=True
    )
    assert process.returncode == 0 and "Use m1 cm=0.25" in process.stdout, process.stderr
    table = read_rows(study_copy)
    assert [(row["cpu"], bool(row["median_ms"])) for row in table[:4]] == [("Atom", True)] * 2 + [("Atom", False)] * 2
    assert "'export' extra" in table[2]["note"]
    assert read_rows(study_copy, *SCORE_COLUMNS)[:2] == read_rows(finished_study, *SCORE_COLUMNS) and table[
        4:
    ] == read_rows(finished_study)


def test_missing_model_file_is_not_replaced_by_an_untrained_model(study_copy):
    (study_copy / read_rows(study_copy)[0]["model"]).unlink()
    assert "No such file" in run_study(study_copy, "--time-only", expected_exit_code=1).stderr
    assert read_rows(study_copy, "median_ms") == [("",)] * 2


def test_time_only_needs_no_dataset_and_records_runtime_failures(tmp_path, monkeypatch):
    def raise_error(*_):
        raise RuntimeError("no\nkernel")

    monkeypatch.setattr("fyolo.runtime.engines.litert.Session.run", raise_error)
    search_options = (
        "--arch",
        SMALL_ARCH,
        "--arch",
        write_cfg(tmp_path, YOLO),
        "--engine",
        "native",
        "--engine",
        "litert",
    )
    result = run_study(
        tmp_path / "out", "--time-only", *search_options, "--precision", "int8", "--precision", "bf16", *TIMING_OPTIONS
    )
    assert "within 50 ms: 2 of 2" in result.stdout
    table = read_rows(tmp_path / "out")
    assert [(row["classes"], row["note"]) for row in table if row["median_ms"]] == [("20", ""), ("2", "")]
    assert "no precision 'bf16'" in table[1]["note"] and table[2]["note"] == "RuntimeError: no kernel"
    assert not any(row["weights"] or row["map50_voc07"] for row in table)


def test_training_after_time_only_continues_after_a_failure_and_retries_it(
    finished_study, dataset_directory, tmp_path, monkeypatch
):
    def train_or_fail(*arguments, **options):
        if options.get("arch"):
            raise MemoryError("too large")
        return original_train(*arguments, **options)

    original_train, source = fyolo.train, finished_study / read_rows(finished_study)[0]["model"]
    monkeypatch.setattr(fyolo, "train", train_or_fail)
    run_study(
        tmp_path,
        "--time-only",
        "--arch",
        "m1",
        "--arch",
        source,
        "--engine",
        "native",
        "--precision",
        "fp32",
        *TIMING_OPTIONS,
    )
    noise = (tmp_path / "frame.png").read_bytes()
    run_study(tmp_path, "--data", dataset_directory, "--epochs", 1, "--train-threads", 1, expected_exit_code=1)
    assert read_rows(tmp_path, "classes", "weights", "note") == [
        ("2", "", "MemoryError: too large"),
        ("2", "fine-tuned", ""),
    ]
    assert (tmp_path / "frame.png").read_bytes() != noise
    monkeypatch.undo()
    assert "[2/2]" not in run_study(tmp_path, "--train-threads", 1).stderr
    assert read_rows(tmp_path, "weights", "note") == [("trained", ""), ("fine-tuned", "")]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--epochs", 7], "training budget 40 epochs"),
        (["--hours", 1], "training budget 40 epochs"),
        (["--seed", 1], "seed 0, not 1"),
        (["--time-only", "--classes", 9], "class count 2, not 9"),
        (["--classes", 9], "Omit --classes"),
        (["--split", "train"], "'train' contains the training images"),
        (["--engine", "tensorrt"], "Unknown --engine 'tensorrt'"),
        (["--precision", "fp16"], "--precision: Input should be 'fp32'"),
        (["--preset", "third"], "Unknown --preset 'third'"),
        (["--budget", "nan"], "--budget"),
        (["--metric", "f1"], "--metric"),
        (["--imgsz", "big"], "Expected N or HxW"),
        (["--arch", "m1 cm=-1"], "positive"),
        (["--target", "z80"], "z80"),
    ],
)
def test_invalid_option_modifies_no_file(study_copy, options, expected_message):
    before = read_files(study_copy)
    assert expected_message in run_study(study_copy, *options, expected_exit_code=1).stderr
    assert read_files(study_copy) == before


def test_changed_labels_corrupt_record_and_unrelated_directory_are_rejected(study_copy, dataset_directory, tmp_path):
    edited = shutil.copytree(dataset_directory, tmp_path / "edited")
    (edited / "labels/val/frame0.txt").write_text("0 0.5 0.5 0.2 0.2")
    assert "the labels or the split differ" in run_study(study_copy, "--data", edited, expected_exit_code=1).stderr
    (study_copy / "study.json").write_text('{"version": 2}')
    assert "another version" in run_study(study_copy, expected_exit_code=1).stderr
    (study_copy / "study.json").unlink()
    assert "Pass a different --out" in run_study(study_copy, "--time-only", expected_exit_code=1).stderr
    assert "pass --data" in run_study(tmp_path / "new", expected_exit_code=1).stderr and not (tmp_path / "new").exists()
