import re

import numpy as np
import pytest
from PIL import Image

import fyolo
from fyolo.errors import OptionError, OutputError
from fyolo.exporters.c import codegen, export_c
from fyolo.model.file import save_model
from tests.cli.runner import run_cli
from tests.exporters.c.harness import (
    STRICT_FLAGS,
    Request,
    build_driver,
    build_with_cmake,
    make_small_model,
    run_command,
    write_sources,
)
from tests.programs import require_programs

NAMES = '"a" */ \\0 ??/ %s $x\n=1', "caf\u00e9 <script>\x017"
FILES = {"fyolo.c", "fyolo.h", "fyolo_example.c", "CMakeLists.txt", ".fyolo-export"}
NULL, WORKSPACE, FORMAT, SIZE, STRIDE, OPTIONS = range(-1, -7, -1)
IMAGE = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    write_sources(directory, make_small_model(names=NAMES), "generic", "int8")
    return directory


@pytest.fixture(scope="module")
def send_requests(directory):
    return build_driver(directory, "clang -O0 -fsanitize=address,undefined -fno-sanitize-recover=all")


def test_invalid_arguments_return_error_codes(send_requests):
    cases = [
        (Request(b""), NULL),
        (Request(missing_workspace_bytes=1), WORKSPACE),
        *((Request(format=value), FORMAT) for value in (-1, 8)),
        *((Request(width=side), SIZE) for side in (0, -4, 8193, 2**31 - 1)),
        *((Request(height=side), SIZE) for side in (0, -4, 32769)),
        *((Request(width=3, format=format), SIZE) for format in ("yuyv", "uyvy")),
        (Request(height=3, format="nv12"), SIZE),
        *((Request(stride=stride), STRIDE) for stride in (4, 11, -11)),
        *((Request(conf=value), OPTIONS) for value in (-0.1, 25, np.nan)),
        (Request(iou=1.5), OPTIONS),
        (Request(max_boxes=0), OPTIONS),
        *((Request(classes=[0, value]), OPTIONS) for value in (-1, 2)),
    ]
    requests, codes = zip(*cases, strict=True)
    assert send_requests(requests) == list(codes)


@pytest.mark.parametrize("options", [{"classes": [1]}, {"classes": []}, {"conf": 0, "iou": 1}, {"conf": 1}])
def test_options(send_requests, options):
    (rows,) = send_requests([Request(IMAGE.tobytes(), width=40, height=30, max_boxes=500, **options)])
    expected = fyolo.load(make_small_model())(IMAGE, max_det=500, pixel_format="rgb", **{"conf": 0.1} | options)
    np.testing.assert_allclose(rows[:, 4], expected.confidence, rtol=1e-5)
    assert sorted(rows[:, 5]) == sorted(expected.class_id)


def test_the_widest_frame_and_a_separate_chroma_plane(send_requests):
    luma, chroma = (np.random.default_rng(rows).bytes(rows * 8192) for rows in (2, 1))
    frame = Request(luma + chroma, width=8192, height=2, format="nv12")
    contiguous, separate, _ = send_requests(
        [
            frame,
            frame._replace(content=chroma + luma, start=8192, chroma=0),
            frame._replace(content=luma * 4, format="rgba"),
        ]
    )
    assert len(contiguous) and np.array_equal(contiguous, separate)


def test_the_example_prints_names_verbatim(directory):
    run_command(directory, "gcc", *STRICT_FLAGS, "-std=c99", "fyolo.c", "fyolo_example.c", "-o", "example")
    (directory / "photo.ppm").write_bytes(b"P6\n# from GIMP\n40 30\n255\n" + IMAGE.tobytes())
    expected = fyolo.load(make_small_model())(Image.open(directory / "photo.ppm"), conf=0.1)
    stdout = run_command(directory, directory / "example", "photo.ppm", "0.1").stdout.decode()
    assert set(expected.class_id) == {0, 1}
    assert re.fullmatch("".join(rf"(\S+ ){{5}}{n} {re.escape(NAMES[n])}\n" for n in expected.class_id), stdout)


def test_two_exports_link_into_one_cpp_program_and_need_nothing_else(tmp_path):
    for prefix, precision in (("ball", "int8"), ("Goal", "fp32")):
        write_sources(tmp_path / prefix, make_small_model(), "generic", precision, prefix)
        run_command(tmp_path, "gcc", "-O2", "-fno-pie", "-fno-stack-protector", "-c", f"{prefix}/{prefix}.c")
        symbols = [
            line.split()[-2:] for line in run_command(tmp_path, "nm", f"{prefix}.o").stdout.decode().splitlines()
        ]
        assert {kind for kind, _ in symbols} == {"T", "t", "r"}  # nothing undefined, and nothing writable
        assert all(name.startswith(f"{prefix}_") for kind, name in symbols if kind == "T")
    (tmp_path / "main.cpp").write_text("""#include "ball/ball.h"
        #include "Goal/Goal.h"
        char a[BALL_WORKSPACE_BYTES], b[GOAL_WORKSPACE_BYTES];
        int main() { return ball_self_test(a, sizeof a) || Goal_self_test(b, sizeof b); }""")
    run_command(tmp_path, "g++", *STRICT_FLAGS, "-pedantic", "-no-pie", "main.cpp", "ball.o", "Goal.o", "-o", "main")
    run_command(tmp_path, tmp_path / "main")


def test_cmake_builds_two_exports_into_a_project_and_one_on_its_own(tmp_path):
    for prefix in ("ball", "Goal"):
        write_sources(tmp_path / prefix, make_small_model(), "generic", "int8", prefix)
    (tmp_path / "main.cpp").write_text("""#include "ball.h"
        #include "Goal.h"
        char a[BALL_WORKSPACE_BYTES], b[GOAL_WORKSPACE_BYTES];
        int main() { return ball_self_test(a, sizeof a) || Goal_self_test(b, sizeof b); }""")
    (tmp_path / "CMakeLists.txt").write_text("""cmake_minimum_required(VERSION 3.16)
        project(robot C CXX)
        add_compile_options(-ffast-math)
        add_subdirectory(ball)
        add_subdirectory(Goal)
        add_executable(main main.cpp)
        target_link_libraries(main ball Goal)""")
    for directory, program in ((tmp_path, "main"), (tmp_path / "ball", "ball_example")):
        build_with_cmake(directory)
        run_command(directory, directory / "build" / program)
    assert not (tmp_path / "build" / "ball" / "ball_example").exists()


def test_cmake_passes_the_flags_that_clang_needs(tmp_path):
    require_programs("aarch64-linux-gnu-gcc", "clang")
    write_sources(tmp_path, make_small_model(), "neon-dot", "int8")
    settings = (
        "SYSTEM_NAME=Linux",
        "C_COMPILER=clang",
        "C_COMPILER_TARGET=aarch64-linux-gnu",
        "EXE_LINKER_FLAGS=-static",
    )
    build_with_cmake(tmp_path, *(f"-DCMAKE_{setting}" for setting in settings))
    run_command(tmp_path, "qemu-aarch64", "-cpu", "max", "build/fyolo_example")


def test_the_users_own_cmake_file_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    (tmp_path / "CMakeLists.txt").write_text("project(mine)")
    export_c(make_small_model(), tmp_path, "generic")
    assert (tmp_path / "CMakeLists.txt").read_text() == "project(mine)" and (tmp_path / "fyolo.c").exists()


def test_the_command_checks_reports_and_keeps_an_edited_file(tmp_path):
    save_model(make_small_model(names=NAMES), model := tmp_path / "model.safetensors")
    command = "export", "--model", model, "--format", "c", "--target", "armv7", "--out", (out := tmp_path / "c")
    require_programs("arm-linux-gnueabihf-gcc", "qemu-arm", "size")
    result = run_cli(*command)
    assert result[:2] == (0, f"{out}\n") and {path.name for path in out.iterdir()} == FILES
    assert re.search(
        r"Flash: .* KiB of code.*RAM: .* KiB of stack.*checked against the model", result.stderr, re.DOTALL
    )

    (out / "fyolo_example.c").write_text("mine")
    assert "fyolo_example.c: was edited" in run_cli(*command, "--target", "wasm").stderr
    assert (out / "fyolo_example.c").read_text() == "mine" and "armv7" in (out / "fyolo.h").read_text()


def test_without_a_compiler_the_export_is_unverified(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "Not checked" in export_c(make_small_model(), tmp_path, "generic").verdict
    assert {path.name for path in tmp_path.iterdir()} == FILES


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("3.92156886e-03f", "4e-03f", "self-test produced incorrect output"),  # 1 / 255
        (" <= v", " <= 1e9f + v", "keeps boxes that overlap"),
    ],
)
def test_an_incorrect_export_is_not_written(tmp_path, monkeypatch, original, replacement, message):
    require_programs("cc")
    render = codegen.render_c
    monkeypatch.setattr(codegen, "render_c", lambda *arguments: render(*arguments).replace(original, replacement))
    with pytest.raises(OutputError, match=message):
        export_c(make_small_model(), tmp_path / "c", "generic")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("prefix", ["", "2d", "my-model", "../x", "caf\u00e9", "x\n"])
def test_the_prefix_must_be_a_c_identifier(tmp_path, prefix):
    with pytest.raises(OptionError, match="not a valid C identifier"):
        export_c(make_small_model(), tmp_path, prefix=prefix)
