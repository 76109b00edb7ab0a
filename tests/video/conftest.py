import pytest

import fyolo
from tests.video.factories import make_tiny_model


@pytest.fixture(scope="session")
def detector():
    return fyolo.load(make_tiny_model())
