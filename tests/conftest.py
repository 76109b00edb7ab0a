import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

SHARED = Path(__file__).resolve().parents[2] / "shared"
IS_XDIST_WORKER = "PYTEST_XDIST_WORKER" in os.environ

if IS_XDIST_WORKER:  # there is one worker per core, and idle BLAS and OpenMP threads spin
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(variable, "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The directory of published models and labeled images, which cannot be in the repository."""
    if not SHARED.is_dir():
        pytest.skip(f"the published models and datasets are not in {SHARED}")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    """A new cache for each run, which its xdist workers share."""
    directory = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FYOLO_CACHE", str((directory.parent if IS_XDIST_WORKER else directory) / "cache"))
        yield


def pytest_collection_finish():
    gc.freeze()  # or each full collection would traverse torch and every other imported module


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("FYOLO_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"A full run allows no skip: {report.longrepr}"
    return report
