"""Study directories written by fyolo 0.1.0 (commit 8ecb4ab). Never regenerate them.

Their slugs and timing digests hash each model's JSON description, so a change to that JSON would orphan their results.
`trained` has an architecture and a Darknet cfg, trained for 3 epochs on `shapes`; its `runs/` is omitted.
`time-only` has two untrained architectures, the cfg and a model file. Neither includes its `report.html`.
"""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest

from tests.cli.runner import run_cli

FIXTURES = Path(__file__).parent / "fixtures" / "version-1"
ORIGINAL_DIRECTORY = "/tmp/version-1"  # the prefix of the absolute paths in study.json
STEP_MESSAGE = re.compile(r"\[\d+/\d+\]")  # logged before each training, scoring or timing step


@pytest.fixture
def fixture_copy(tmp_path, monkeypatch):
    """A copy of the fixtures, on a host that has the CPU name that they record."""
    monkeypatch.setattr("fyolo.study.measurement.get_cpu_name", lambda: "Fixture CPU")
    directory = shutil.copytree(FIXTURES, tmp_path / "version-1")
    for path in directory.glob("*/study.json"):
        path.write_text(path.read_text().replace(ORIGINAL_DIRECTORY, json.dumps(directory.as_posix())[1:-1]))
    return directory


def resume_study(directory, *options):
    result = run_cli("study", "--out", directory, "--target", "generic", *options)
    assert result.exit_code == 0, result.stderr
    return result


def read_rows(directory):
    with (directory / "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_model_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("models/*")}


@pytest.mark.parametrize(
    ("name", "options"), [("trained", []), ("trained", ["--time-only"]), ("time-only", ["--time-only"])]
)
def test_resuming_reports_all_results_and_repeats_no_step(fixture_copy, name, options):
    result = resume_study(fixture_copy / name, *options)
    assert not STEP_MESSAGE.search(result.stderr)
    rows = read_rows(fixture_copy / name)
    assert len(rows) == 4 and rows == read_rows(FIXTURES / name)
    assert read_model_files(fixture_copy / name) == read_model_files(FIXTURES / name)
    report = (fixture_copy / name / "report.html").read_text("utf-8")
    assert all(f"{row['architecture']} at 64" in report for row in rows)


def test_repeating_the_original_command_finds_the_same_variants(fixture_copy):
    """`--arch FILE` recomputes the digest in the variant's slug."""
    variants = "--arch", "m1 cm=0.02 tile=1", "--arch", fixture_copy / "model.cfg", "--imgsz", 64
    result = resume_study(fixture_copy / "trained", "--data", fixture_copy / "shapes", "--epochs", 3, *variants)
    assert not STEP_MESSAGE.search(result.stderr)
    assert read_rows(fixture_copy / "trained") == read_rows(FIXTURES / "trained")


def test_retiming_runs_the_saved_models_and_keeps_their_scores(fixture_copy):
    assert STEP_MESSAGE.findall(resume_study(fixture_copy / "trained", "--retime").stderr) == ["[1/2]", "[2/2]"]
    for row, expected in zip(read_rows(fixture_copy / "trained"), read_rows(FIXTURES / "trained"), strict=True):
        assert float(row["median_ms"]) > 0 and not row["note"]
        assert all(row[column] == expected[column] for column in ("model", "best_epoch", "map50_all_point"))
