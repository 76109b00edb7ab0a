"""Each target, on the oldest CPU that it claims, gives the native engine's boxes and compiles without a warning."""

import numpy as np
import pytest

import fyolo
from fyolo.compiler.kernels.resize import PIXEL_FORMATS
from fyolo.compiler.targets import list_runnable_targets
from fyolo.model.builder import GraphBuilder
from tests.exporters.c.harness import STRICT_FLAGS, Request, build_driver, make_small_model, run_command, write_sources
from tests.programs import require_programs
from tests.random_models import build_with_heads, calibrate_on_noise

GCC, CLANG = "gcc -O2", "clang -O2"
SANITIZED = "-fsanitize=address,undefined -fno-sanitize-recover=all"
AARCH64, ARMV7 = "aarch64-linux-gnu-gcc -O2 -static", "arm-linux-gnueabihf-gcc -O2 -static"
SYSTEMS = [
    ("avx512", "int8", GCC, ""),
    ("avx512", "int8", f"{CLANG} -march=native", ""),  # allows unintended FMA contraction
    ("avx512", "fp32", "g++ -O3", ""),
    ("avx2-vnni", "int8", GCC, ""),
    ("avx2", "int8", f"clang -O0 {SANITIZED}", ""),
    ("avx2", "fp32", GCC, "qemu-x86_64 -cpu Haswell"),
    ("sse4", "int8", f"gcc {SANITIZED}", ""),
    ("sse4", "fp32", CLANG, "qemu-x86_64 -cpu Penryn"),
    ("ssse3", "int8", "i686-linux-gnu-gcc -O2 -static", "qemu-i386 -cpu n270"),
    ("neon-dot", "int8", AARCH64, "qemu-aarch64 -cpu cortex-a76"),
    ("neon", "int8", AARCH64, "qemu-aarch64 -cpu cortex-a53"),
    ("neon", "fp32", f"{CLANG} -static --target=aarch64-linux-gnu", "qemu-aarch64 -cpu cortex-a53"),
    ("armv7", "int8", ARMV7, "qemu-arm -cpu cortex-a8"),
    ("armv7", "fp32", ARMV7, "qemu-arm -cpu cortex-a8"),
    ("generic", "int8", GCC, "qemu-x86_64 -cpu Opteron_G1"),
]


def make_model_with_every_kernel(kind, resize, grey):
    g = GraphBuilder(grey=grey)
    x = g.maxpool(g.conv(0, 8, 3, activation="leaky"), 2, 2)
    wide = g.conv(g.conv(x, 24, 1, activation="relu6"), 24, 3, groups=24, activation="relu")
    x = g.add(g.conv(wide, 8, 1), x, "logistic")
    small = g.maxpool(g.conv(x, 16, 3, 2, groups=8), 3, 1)
    return calibrate_on_noise(
        build_with_heads(g, [g.concat(g.upsample(small, 2, like=x), x)], (12, 20), 3, kind, resize=resize)
    )


def iter_frames():
    """Each format, as the native engine takes it, and then packed, padded and bottom-up as C does."""
    rng = np.random.default_rng(0)
    for format in PIXEL_FORMATS:
        for height, width, padding in ((2, 2, 0), (30, 70, 5), (44, 26, -3)):
            channels = {"grey": 1, "yuyv": 2, "uyvy": 2, "nv12": 1}.get(format, len(format))
            array = rng.integers(0, 256, (height * 3 // 2 if format == "nv12" else height, width, channels), np.uint8)
            rows = np.pad(array.reshape(len(array), -1), ((0, 0), (0, abs(padding))))[:: -1 if padding < 0 else 1]
            content, stride = rows.tobytes()[: rows.size - abs(padding)], int(np.sign(padding)) * rows.shape[1]
            start = rows.size - rows.shape[1] if padding < 0 else 0
            yield array, Request(content, start, -1, width, height, stride, format)


def assert_same_boxes(send_requests, model, precision):
    detector, (arrays, requests) = fyolo.load(model, precision=precision), zip(*iter_frames(), strict=True)
    total = 0
    for array, request, rows in zip(arrays, requests, send_requests(requests), strict=True):
        expected = detector(array, request.conf, request.iou, request.max_boxes, pixel_format=request.format)
        np.testing.assert_allclose(rows[:, 4], expected.confidence, rtol=1e-4, err_msg=str(request[1:]))
        if request.width > 2:  # a uniform image has tied scores
            np.testing.assert_allclose(rows[:, :4], expected.xyxy, atol=1e-2, err_msg=str(request[1:]))
            np.testing.assert_array_equal(rows[:, 5], expected.class_id)
            total += len(rows)
    assert total > 100


@pytest.mark.parametrize(
    ("target", "precision", "compiler", "launcher"), [s for s in SYSTEMS if s[3] or s[0] in list_runnable_targets()]
)
def test_boxes(tmp_path, target, precision, compiler, launcher):
    require_programs(compiler.split()[0], *launcher.split()[:1])
    variant = SYSTEMS.index((target, precision, compiler, launcher))
    model = make_model_with_every_kernel(
        *[("yolo", "letterbox", False), ("region", "stretch", False), ("ssd", "stretch", True)][variant % 3]
    )
    write_sources(tmp_path, model, target, precision)
    assert_same_boxes(build_driver(tmp_path, compiler, launcher), model, precision)


def test_webassembly_needs_no_library(tmp_path):
    require_programs("clang", "wasm-ld", "node")
    write_sources(tmp_path, make_model_with_every_kernel("yolo", "stretch", False), "wasm", "int8")
    linking = "-nostdlib -Wl,--no-entry,--export=fyolo_self_test,--export=__heap_base,--initial-memory=4194304"
    run_command(tmp_path, *f"{CLANG} --target=wasm32 -msimd128 {linking} fyolo.c -o fyolo.wasm".split(), *STRICT_FLAGS)
    script = """const { exports } = new WebAssembly.Instance(new WebAssembly.Module(fs.readFileSync("fyolo.wasm")));
        exports.fyolo_self_test(exports.__heap_base, 1 << 20)"""
    assert run_command(tmp_path, "node", "-p", script).stdout == b"0\n"


@pytest.mark.parametrize(
    ("target", "compiler", "hint"),
    [
        ("neon", "gcc", "Use a compiler for that CPU"),
        ("sse4", "gcc -ffast-math", "without -ffast-math"),
        ("generic", "i686-linux-gnu-gcc", "-mfpmath=sse"),
        ("neon-dot", "clang --target=aarch64-linux-gnu", "-march=armv8.2-a+dotprod"),
    ],
)
def test_an_unsupported_build_fails_with_a_hint(tmp_path, target, compiler, hint):
    write_sources(tmp_path, make_small_model(), target, "fp32")
    process = run_command(tmp_path, *compiler.split(), "-E", "fyolo.c", check=False)
    assert process.returncode and hint in process.stderr.decode()
