"""Skip a test that needs a system package."""

import shutil

import pytest


def require_programs(*names):
    for name in names:
        if not shutil.which(name):
            pytest.skip(f"{name} is not installed; .ci/run lists the packages")
