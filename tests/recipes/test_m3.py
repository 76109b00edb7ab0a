import fyolo
from recipes.m3 import OPTIONS, build_weights
from tests.training.synthetic_dataset import write_shapes


def test_the_recipe_writes_a_calibrated_model_with_the_main_datasets_classes(shared, tmp_path):
    main, extra = write_shapes(tmp_path / "main"), write_shapes(tmp_path / "extra", names=("red", "other"))
    backbone = shared / "models/mobilenetv4_conv_small.safetensors"
    small_run = {"backbone": backbone, "cm": 0.25, "imgsz": 64, "epochs": 1, "threads": 1}
    build_weights(str(main), [str(extra)], tmp_path / "run", OPTIONS | small_run)
    detector = fyolo.load(tmp_path / "run/m3.safetensors")
    assert detector.names == ("red", "green")
    assert "int8" in repr(detector)
