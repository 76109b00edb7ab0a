import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from PIL import Image

import fyolo
from fyolo.model.builder import GraphBuilder
from fyolo.model.file import save_model
from tests.cli.runner import run_cli
from tests.random_models import build_with_heads

NAMES = ("tvmonitor", "traffic light", '=é,"[bold]:cat:\x1b[2J\n')
IMAGE = Image.fromarray(skimage.data.astronaut()[:300:3, :480:3])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    g = GraphBuilder()
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    save_model(replace(build_with_heads(g, [g.conv(0, 8, 5, 8)], (32, 40), classes=3), names=NAMES), path)
    return path


@pytest.fixture
def run_predict(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: run_cli("predict", "--model", model, *arguments)


def write_images(*names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        IMAGE.save(name)


def read_files(directory="."):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()
    }


def test_the_papers_model_detects_the_astronaut(shared, tmp_path):
    Image.fromarray(skimage.data.astronaut()).save(tmp_path / "a.jpg")
    cfg = shared / "models/yolo-lite/tiny-yolov2-trial3-noBatch.cfg"
    best = run_cli("predict", tmp_path / "a.jpg", "--model", cfg, "--names", "voc", "--json").records[0]["detections"][
        0
    ]
    left, top, right, bottom = best["xyxy"]
    assert best["name"] == "person"
    assert left < 180 < 270 < right and top < 120 < 350 < bottom  # her face and her chest


@pytest.mark.parametrize(
    ("flags", "load_options", "call_options"),
    [
        ([], {}, {}),
        (["--conf", 0.4], {}, {"conf": 0.4}),
        (["--iou", 0.05], {}, {"iou": 0.05}),
        (["--max-det", 2], {}, {"max_det": 2}),
        (["--classes", "TV, traffic light"], {}, {"classes": [0, 1]}),
        (["--classes", "0", "--classes", NAMES[2]], {}, {"classes": [0, 2]}),
        (["--imgsz", "24x48"], {"imgsz": "24x48"}, {}),
        (["--names", "a,b,c"], {"names": ["a", "b", "c"]}, {}),
    ],
)
def test_json_matches_the_api(run_predict, model, flags, load_options, call_options):
    write_images("a.png")
    expected = fyolo.load(model, **load_options)("a.png", **call_options).to_dict()
    assert run_predict("a.png", "--json", *flags).records == [{"source": "a.png", "frame": 0, **expected}]
    assert expected["detections"] and (expected == fyolo.load(model)("a.png").to_dict()) == (not flags)
    assert list(read_files()) == ["a.png"]


@pytest.mark.parametrize("flags", [["--engine", "onnxruntime"], ["--target", "generic", "--precision", "fp32"]])
def test_engines_and_targets_agree(run_predict, flags):
    write_images("a.png")
    native, other = (
        run_predict("a.png", "--json", "--max-det", 3, *more).records[0]["detections"] for more in ([], flags)
    )
    assert np.allclose([box["xyxy"] for box in native], [box["xyxy"] for box in other], atol=0.02)


def test_exif_orientation_applies_to_detection_and_drawing(run_predict):
    exif = Image.Exif()
    exif[0x0112] = 6
    IMAGE.transpose(Image.Transpose.ROTATE_90).save("sideways.png", exif=exif)
    write_images("upright.png")
    sideways, upright = run_predict("sideways.png", "upright.png", "--json", "--out", "out").records
    assert sideways == {**upright, "source": "sideways.png"}
    assert read_files("out")["sideways.png"] == read_files("out")["upright.png"] != read_files()["upright.png"]


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        (["in"], ["in/2.JPG", "in/10.png", "in/[é] 1.jpg", "in/sub/3.jpg"]),
        (["in/*.jpg", "in/sub/"], ["in/[é] 1.jpg", "in/sub/3.jpg"]),
        (["in/**/*.jpg"], ["in/[é] 1.jpg", "in/sub/3.jpg"]),
        (["in/**"], ["in/2.JPG", "in/10.png", "in/[é] 1.jpg", "in/sub/3.jpg"]),
        (["i?/s*"], ["in/sub/3.jpg"]),
        (["in/[é] 1.jpg", "in/Thumbs.db"], ["in/[é] 1.jpg"]),
    ],
)
def test_sources(run_predict, sources, expected):
    write_images("in/10.png", "in/2.JPG", "in/[é] 1.jpg", "in/sub/3.jpg")
    for ignored_name in ".DS_Store", "._2.JPG", "Thumbs.db", "2.txt":
        Path("in", ignored_name).write_text("ignored")
    result = run_predict(*sources, "--json")
    assert (result.exit_code, [record["source"] for record in result.records]) == (0, expected)


def test_corrupt_files_are_reported_and_skipped(run_predict):
    write_images("in/a.jpg", "in/d.jpg")
    Path("in/b.jpg").touch()
    Path("in/c.jpg").write_bytes(Path("in/a.jpg").read_bytes()[:2000])
    result = run_predict("in", "--json", "--out", "out")
    assert (result.exit_code, [record["source"] for record in result.records]) == (1, ["in/a.jpg", "in/d.jpg"])
    assert "in/b.jpg" in result.stderr and "in/c.jpg" in result.stderr
    assert sorted(read_files("out")) == ["a.jpg", "d.jpg"]


@pytest.mark.parametrize(
    ("sources", "out", "written"),
    [
        (["a"], "out", ["out/x.jpg", "out/labels/x.txt", "out/sub/x.jpg", "out/labels/sub/x.txt"]),
        (["a/x.jpg", "a/sub"], "out", ["out/x.jpg", "out/labels/x.txt", "out/x~2.jpg", "out/labels/x~2.txt"]),
        (["a/x.jpg", "b/x.png"], "out", ["out/x.jpg", "out/labels/x.txt", "out/x~2.png", "out/labels/x~2.txt"]),
        (["a/sub"], "a/sub", ["a/sub/x~2.jpg", "a/sub/labels/x~2.txt"]),
        (["a/x.jpg"], "b", ["b/x~2.jpg", "b/labels/x~2.txt"]),  # whose labels/x.txt is the user's own
        (["b/y.gif"], "out", ["out/y.jpg", "out/labels/y.txt"]),
        (["a/s*/../../b/*.png"], "out", ["out/x.png", "out/labels/x.txt"]),
    ],
)
def test_nothing_is_overwritten(run_predict, sources, out, written):
    write_images("a/x.jpg", "a/sub/x.jpg", "b/x.png", "b/y.gif")
    Path("b/labels").mkdir()
    Path("b/labels/x.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    before = read_files()
    assert run_predict(*sources, "--out", out, "--save-txt").exit_code == 0
    Path(out, "labels/classes.txt").unlink()
    assert before.items() <= read_files().items()
    assert read_files().keys() - before.keys() == set(written)


def test_a_second_run_neither_reads_nor_replaces_the_first(run_predict):
    write_images("a.jpg")
    run_predict(".", "--save-txt")
    assert "~2" in run_predict(".", "--save-txt").stderr
    assert sorted(read_files("runs/predict")) == [
        "a.jpg",
        "a~2.jpg",
        "labels/a.txt",
        "labels/a~2.txt",
        "labels/classes.txt",
    ]


def test_labels_are_saved_with_their_class_names(run_predict):
    write_images("classes.png")
    assert run_predict("classes.png", "--out", "out", "--save-txt").exit_code == 0
    before = read_files("out")
    assert before["labels/classes.txt"].decode().split("\n") == [*map(str.strip, NAMES), ""]
    assert "labels/classes~2.txt" in before
    result = run_predict("classes.png", "--out", "out", "--save-txt", "--names", "a,b,c")
    assert (result.exit_code, "other classes" in result.stderr, read_files("out")) == (1, True, before)


@pytest.mark.parametrize(("flag", "columns"), [("--save-txt", 5), ("--save-conf", 6)])
def test_labels_match_the_json(run_predict, flag, columns):
    write_images("a.png")
    boxes = run_predict("a.png", "--json", "--out", "out", flag).records[0]["detections"]
    rows = np.loadtxt("out/labels/a.txt")
    center, size = rows[:, 1:3] * IMAGE.size, rows[:, 3:5] * IMAGE.size
    assert rows.shape == (len(boxes), columns)
    assert rows[:, 0].tolist() == [box["class_id"] for box in boxes]
    assert np.allclose(np.hstack([center - size / 2, center + size / 2]), [box["xyxy"] for box in boxes], atol=0.01)
    assert np.allclose(rows[:, 5:], [[box["confidence"]] for box in boxes], atol=1e-4)


def test_an_image_without_detections_gets_an_empty_label_file(run_predict):
    write_images("a.png")
    assert run_predict("a.png", "--conf", 1, "--out", "out", "--save-txt").stdout == "a.png: nothing\n"
    assert read_files("out")["labels/a.txt"] == b""


def test_peak_memory_is_independent_of_the_image_count(run_predict, monkeypatch):
    monkeypatch.setattr("fyolo.parallel.get_core_count", lambda: 2)
    IMAGE.resize((640, 480)).save("a.jpg")

    def measure_peak_memory(count):
        tracemalloc.start()
        assert run_predict(*["a.jpg"] * count, "--max-det", 1, "--out", "out").exit_code == 0
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(8) + 5 * 640 * 480 * 3 > measure_peak_memory(80)


def test_control_characters_in_names_are_escaped(run_predict):
    write_images("[red]\x1b[2J.png")
    result = run_predict(".", "--classes", 2, "--max-det", 1)
    assert result.stdout == '[red]\\x1b[2J.png: 1 =é,"[bold]:cat:\\x1b[2J\\n\n'


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone\x1b.jpg"], "gone\\x1b.jpg: no such file"),
        ([""], "no such file"),
        (["x" * 5000], "no such file"),
        (["empty"], "empty: contains no images"),
        (["*.gif"], "*.gif: contains no images"),
        (["a.png", "--classes", "trafic light"], "tvmonitor, traffic light"),
        (["a.png", "--classes", "3"], "no class 3"),
        (["a.png", "--classes", ","], "no class ''"),
        (["a.png", "--conf", "25"], "conf"),
        (["a.png", "--iou", "nan"], "iou"),
        (["a.png", "--max-det", "0"], "max_det"),
        (["a.png", "--engine", "gpu"], "native"),
        (["a.png", "--target", "z80"], "z80"),
        (["a.png", "--weights", "a.weights"], "--weights"),
        (["a.png", "--out", "a.png"], "cannot be written"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_arguments_are_reported(run_predict, arguments, message):
    write_images("a.png")
    Path("empty").mkdir()
    result = run_predict(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: ") and message in result.stderr and "\x1b" not in result.stderr


@pytest.mark.parametrize("name", ["clip.gif", "pages.tif"])
def test_skipped_frames_are_reported(run_predict, name):
    IMAGE.save(name, save_all=True, append_images=[IMAGE.rotate(90)])
    write_images("still.png")
    stderr = run_predict(name, "still.png").stderr
    assert f"{name}: has several frames" in stderr
    assert stderr.count("several frames") == 1


def test_slicing_is_suggested_once_for_large_images(run_predict):
    write_images("small.png")
    for name in ("a.png", "b.png"):
        IMAGE.resize((400, 250)).save(name)
    assert "--slice" not in run_predict("small.png").stderr
    unsliced, sliced = (run_predict("a.png", "b.png", "--json", *flags) for flags in ([], ["--slice", 200]))
    assert unsliced.stderr.count("add --slice 80") == 1 and "--slice" not in sliced.stderr
    assert sliced.records != unsliced.records


def test_save_crop_writes_an_image_for_each_box(run_predict):
    write_images("a.png")
    (record,) = run_predict("a.png", "--save-crop", "--max-det", 3, "--json").records
    assert len(list(Path("runs/predict/crops").glob("*/a_?.jpg"))) == len(record["detections"]) == 3
