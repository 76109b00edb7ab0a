import pytest

from fyolo.exporters.web import build_web_files
from fyolo.model.class_names import VOC
from fyolo.model.opening import open_model
from fyolo.quantization.calibration import calibrate

MARKUP_NAME = '<img src=x onerror="document.title=1"></script>*/\n=é'


@pytest.fixture(scope="session")
def yolo_fastest(shared):
    """In INT8, and with markup in the name of its first class."""
    model = open_model(shared / "models/darknet/yolo-fastest-voc.cfg", names=[MARKUP_NAME, *VOC[1:]])
    return calibrate(model, sorted((shared / "data/voc07/JPEGImages").iterdir())[:8])


@pytest.fixture(scope="session")
def site(yolo_fastest):
    return build_web_files(yolo_fastest, "int8")
