import pytest

from fyolo.errors import OptionError, VideoError
from fyolo.video.source import CameraMode, parse_source


@pytest.mark.parametrize(
    ("argument", "kind", "display_name", "name"),
    [
        (0, "webcam", "0", "webcam-0.mp4"),
        ("2", "webcam", "2", "webcam-2.mp4"),
        ("/dev/video3", "webcam", "/dev/video3", "webcam-video3.mp4"),
        ("picamera:1", "picamera", "picamera:1", "picamera.mp4"),
        ("a/12:30.mov", "file", "a/12:30.mov", "12:30.mov"),
        (" RTSP://cam:554/live/1\r\n", "url", "rtsp://cam:554/live/1", "cam-554-live-1.mp4"),
        ("rtsp://me:secret@cam/live", "url", "rtsp://cam/live", "cam-live.mp4"),
        ("rtsp://me:a@secret=b@[::1]:8554", "url", "rtsp://[::1]:8554", "1-8554.mp4"),
        ("http://cam/v.cgi?channel=1&pwd=secret", "url", "http://cam/v.cgi?channel=1&pwd=***", "cam-v.mp4"),
        ("rtsp://cam/user=me_password=secret_channel=1.sdp", "url", "rtsp://cam/user=***", "cam-user.mp4"),
        (
            "rtsp://cam/Streaming/Channels/101",
            "url",
            "rtsp://cam/Streaming/Channels/101",
            "cam-Streaming-Channels-101.mp4",
        ),
        ("rtsp://cam/h264Preview_01_main", "url", "rtsp://cam/h264Preview_01_main", "cam-h264Preview_01_main.mp4"),
        ("rtsps://cam:7441/5nPsecret7?enableSrtp", "url", "rtsps://cam:7441/***?***", "cam-7441.mp4"),
        ("http://cam/live/me/secret/1.ts", "url", "http://cam/live/***/***/1.ts", "cam-live-1.mp4"),
        ("http://cam/hls/secret.m3u8", "url", "http://cam/hls/***.m3u8", "cam-hls.mp4"),
        ("http://cam/video?secret", "url", "http://cam/video?***", "cam-video.mp4"),
        ("http://cam/video?secret==&a=1#secret", "url", "http://cam/video?***&a=***", "cam-video.mp4"),
        ("http://cam#secret", "url", "http://cam***", "cam.mp4"),
        ("https://cam/../../x.mp4", "url", "https://cam/../../x.mp4", "cam-..-..-x.mp4"),
    ],
)
def test_sources_are_parsed(argument, kind, display_name, name):
    source = parse_source(argument)
    assert (source.kind, source.display_name, source.name) == (kind, display_name, name)
    assert "secret" not in repr(source)


def test_a_directory_takes_precedence_over_a_camera(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "0").mkdir()
    assert (parse_source("0").kind, parse_source(0).kind) == ("file", "webcam")


@pytest.mark.parametrize(
    "argument",
    ["rtsp://me:secret/x@cam/", "rtsp://me:1#secret@cam", "rtsp://me:secret", "ftp://me:secret@cam", b"secret", None],
)
def test_errors_quote_no_password(argument):
    with pytest.raises(VideoError) as raised:
        parse_source(argument)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "argument",
    [
        "rtsp:/me:secret@cam/1",
        "me:secret@cam/1",
        "cam/v?pwd=secret@x",
        "c:80/v?p=secret@",
        "rtsp:/cam/secret",
        "cam:554/secret",
        "cam/v?secret123",
    ],
)
def test_a_mistyped_url_shows_no_password(argument):
    assert "secret" not in parse_source(argument).display_name


def test_camera_options_are_parsed():
    source = parse_source("/dev/video2,size=1280x720,fps=7.5,format=mjpeg")
    assert (source.location, source.mode) == ("/dev/video2", CameraMode((1280, 720), 7.5, "mjpeg"))
    assert parse_source("a,fps=1.mp4").kind == "file"


@pytest.mark.parametrize("argument", ["0,size=720", "0,fps=0.0", "0,rate=30", "picamera,format=mjpeg"])
def test_invalid_camera_options_are_rejected(argument):
    with pytest.raises(OptionError, match=argument.partition(",")[2]):
        parse_source(argument)
