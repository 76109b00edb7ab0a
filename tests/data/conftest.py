import pytest

from fyolo.data import open_dataset
from tests.data.factories import write_files


@pytest.fixture
def create_dataset(tmp_path):
    """Return a function that writes `files` and opens the dataset at `path`, relative to their directory."""
    return lambda files, path=".": open_dataset(write_files(tmp_path / "set", files) / path)
