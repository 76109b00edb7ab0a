import io
import struct
import warnings
import zlib

import av
import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from fyolo.errors import ImageError
from fyolo.imaging import image_io
from fyolo.imaging.image_io import read_image, read_image_size

pytestmark = pytest.mark.filterwarnings("error")

RGB = np.random.default_rng(0).integers(0, 256, (23, 37, 3), dtype=np.uint8)
GRAY = RGB[..., 0]
GRAY_AS_RGB = np.dstack([GRAY] * 3)
PALETTE = np.random.default_rng(1).integers(0, 256, (256, 3), dtype=np.uint8)


def encode_image(image, format, **options):
    content = io.BytesIO()
    image.save(content, format, **options)
    return content.getvalue()


def make_orientation_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def make_palette_image():
    image = Image.fromarray(GRAY).copy()
    image.putpalette(PALETTE.tobytes())
    return image


def make_png_header(height, width):
    def make_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    return (
        b"\x89PNG\r\n\x1a\n"
        + make_chunk(b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0))
        + make_chunk(b"IDAT")
    )


@pytest.fixture(autouse=True)
def use_small_strips(monkeypatch):
    monkeypatch.setattr(image_io, "_STRIP_PIXELS", 200)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_every_exif_orientation_is_applied(tmp_path, format, orientation):
    content = encode_image(Image.fromarray(RGB), format, exif=make_orientation_exif(orientation))
    path = tmp_path / "image"
    path.write_bytes(content)
    transposed = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    assert transposed.shape[:2] == ((37, 23) if orientation > 4 else (23, 37))
    with Image.open(path) as pil_image:
        for source in path, str(path), content, bytearray(content), pil_image:
            assert read_image_size(source) == transposed.shape[:2]
            assert np.array_equal(read_image(source), transposed)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_opencv(orientation):
    content = encode_image(Image.fromarray(RGB), "JPEG", exif=make_orientation_exif(orientation), subsampling=0)
    expected = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB)
    assert np.abs(read_image(content) - expected.astype(int)).max() <= 2


@pytest.mark.parametrize(
    "exif",
    [make_orientation_exif(0), make_orientation_exif(9), b"Exif\0\0rubbish, not TIFF"],
    ids=["0", "9", "corrupt"],
)
def test_an_unusable_orientation_is_ignored(exif):
    assert np.array_equal(read_image(encode_image(Image.fromarray(RGB), "PNG", exif=exif)), RGB)


@pytest.mark.parametrize(
    ("image", "format", "options", "expected_rgb"),
    [
        (Image.fromarray(GRAY), "PNG", {}, GRAY_AS_RGB),
        (Image.fromarray(GRAY > 127), "PNG", {}, (GRAY_AS_RGB > 127) * 255),
        (Image.fromarray(RGB[..., :2]), "PNG", {}, GRAY_AS_RGB),
        (Image.fromarray(np.dstack([RGB, GRAY])), "PNG", {}, RGB),
        (make_palette_image(), "PNG", {}, PALETTE[GRAY]),
        (make_palette_image(), "PNG", {"transparency": bytes(range(256))}, PALETTE[GRAY]),
        (make_palette_image(), "GIF", {}, PALETTE[GRAY]),
        (Image.fromarray(RGB).convert("CMYK"), "TIFF", {}, RGB),
        (Image.fromarray(RGB), "BMP", {}, RGB),
        (Image.fromarray(RGB), "JPEG2000", {}, RGB),
        (Image.fromarray(GRAY * np.uint16(257)), "PNG", {}, GRAY_AS_RGB),
        (Image.fromarray(GRAY * np.uint16(256)), "TIFF", {}, GRAY_AS_RGB),
        (Image.fromarray((GRAY * np.uint16(256)).astype(">u2")), "TIFF", {}, GRAY_AS_RGB),
        (Image.fromarray(GRAY * np.uint16(257)), "PPM", {}, GRAY_AS_RGB),
        (Image.fromarray(GRAY * np.int32(257)), "TIFF", {}, GRAY_AS_RGB),
        (Image.fromarray(GRAY).convert("I"), "TIFF", {}, GRAY_AS_RGB),
    ],
    ids=lambda value: getattr(value, "mode", value if isinstance(value, str) else ""),
)
def test_every_mode_is_converted_to_rgb(image, format, options, expected_rgb):
    for source in image, encode_image(image, format, **options):
        rgb = read_image(source)
        assert np.array_equal(rgb, expected_rgb)
        assert rgb.dtype == np.uint8 and rgb.flags.c_contiguous


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
def test_16_bit_color(suffix):
    assert np.array_equal(read_image(cv2.imencode(suffix, RGB[..., ::-1] * np.uint16(257))[1].tobytes()), RGB)


def test_cmyk_jpeg_is_not_inverted():
    content = encode_image(Image.new("RGB", (16, 16), (200, 40, 90)).convert("CMYK"), "JPEG", quality=100)
    assert np.abs(read_image(content) - [200, 40, 90]).max() <= 2


def test_a_pil_image_is_not_modified():
    image = Image.open(
        io.BytesIO(encode_image(make_palette_image(), "PNG", exif=make_orientation_exif(6), transparency=3))
    )
    read_image(image)
    assert (image.size, image.mode, image.getexif()[0x0112], image.info["transparency"]) == ((37, 23), "P", 6, 3)


@pytest.mark.parametrize("name", ["PHOTO.JPG", "really a jpeg.png", "été 写真.jpg"])
def test_names_and_trailing_bytes_do_not_matter(tmp_path, name):
    content = encode_image(Image.fromarray(RGB), "JPEG")
    (tmp_path / name).write_bytes(content + b"a motion photo's video")
    assert np.array_equal(read_image(tmp_path / name), read_image(content))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "Convert it to JPEG"),
        (encode_image(Image.fromarray(RGB), "EPS"), "not an image"),
        (encode_image(Image.fromarray(RGB), "JPEG")[:-200], "truncated"),
        (encode_image(Image.fromarray(RGB), "PNG")[:-200], "truncated"),
        (encode_image(Image.fromarray(RGB), "WEBP")[:-200], "cannot be decoded"),
        (encode_image(Image.fromarray(GRAY / np.float32(255)), "TIFF"), "8 or 16 bits"),
        (encode_image(Image.fromarray(GRAY * np.int32(1000)), "TIFF"), "8 or 16 bits"),
        (make_png_header(1, 32_769), "32,768"),
        (make_png_header(20_000, 20_000), "250,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_file_and_the_reason(tmp_path, content, message):
    if content is not None:
        (tmp_path / "invalid.jpg").write_bytes(content)
    with pytest.raises(ImageError, match=rf"invalid\.jpg: .*{message}"):
        read_image(tmp_path / "invalid.jpg")


def test_the_size_of_a_200_megapixel_image_needs_only_its_header():
    assert read_image_size(make_png_header(12_240, 16_320)) == (12_240, 16_320)


def test_none_from_a_failed_imread_is_rejected():
    with pytest.raises(ImageError, match="Pass a path"):
        read_image(None)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP"])
def test_a_file_truncated_anywhere_is_rejected(format):
    content = encode_image(Image.fromarray(RGB), format)
    for length in {*range(32), *np.linspace(0, 0.9 * len(content), 100, dtype=int)}:
        with warnings.catch_warnings(action="ignore"), pytest.raises(ImageError):  # Pillow warns of truncated EXIF
            read_image(content[:length])


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_sensor_data_in_16_bits_equals_its_8_bit_twin(bit_depth, suffix, channel_count):
    pixels = {1: GRAY, 3: RGB[..., ::-1], 4: np.dstack([RGB[..., ::-1], np.full_like(GRAY, 255)])}[channel_count]
    noise = np.random.default_rng(0).integers(0, 1 << (bit_depth - 8), pixels.shape, np.uint16)
    content = cv2.imencode(suffix, pixels.astype(np.uint16) << (bit_depth - 8) | noise)[1].tobytes()
    assert np.array_equal(read_image(content), GRAY_AS_RGB if channel_count == 1 else RGB)


@pytest.mark.parametrize(("offset", "span"), [(7430, 220), (29000, 2000)])
def test_a_thermal_image_is_stretched(offset, span):
    samples = (offset + GRAY / 255 * span).round().astype(np.uint16)
    assert np.abs(read_image(encode_image(Image.fromarray(samples), "TIFF")) - GRAY_AS_RGB.astype(int)).max() <= 1


def encode_16_bit_gray_with_alpha(samples):
    """Return a PNG file of this color type, which neither Pillow nor OpenCV writes."""
    codec = av.CodecContext.create("png", "w")
    (codec.height, codec.width), codec.pix_fmt = samples.shape, "ya16be"
    frame = av.VideoFrame.from_ndarray(samples, "gray16le").reformat(format="ya16be")
    return bytes(codec.encode(frame)[0])


@pytest.mark.parametrize("file_name", ["gray with alpha.png", "color.png", "color.tiff"])
def test_a_thermal_image_with_several_channels_is_stretched_as_a_file_and_as_a_pil_image(tmp_path, file_name):
    samples, path = (7430 + GRAY / 255 * 220).round().astype(np.uint16), tmp_path / file_name
    if "alpha" in file_name:
        path.write_bytes(encode_16_bit_gray_with_alpha(samples))
    else:
        cv2.imwrite(path, np.dstack([samples] * 3))
    with Image.open(path) as loaded_image:
        loaded_image.load()
    unloaded_image = Image.open(io.BytesIO(path.read_bytes()))
    for source in (path, loaded_image, unloaded_image, unloaded_image):
        assert np.abs(read_image(source) - GRAY_AS_RGB.astype(int)).max() <= 1
    loaded_image.paste("red", (0, 0, *loaded_image.size))
    assert (read_image(loaded_image) == (255, 0, 0)).all()


def test_a_dark_image_that_was_converted_from_8_bits_is_unchanged():
    assert np.array_equal(read_image(Image.fromarray(GRAY // 16 * np.uint16(257))), GRAY_AS_RGB // 16)
