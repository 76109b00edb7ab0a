"""Detect a truncated video file from its container. FFmpeg's demuxers report most truncations as a normal end."""

import re
import struct
import uuid
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

import av
from av.container import InputContainer

_HEADER_BYTES = 4096  # of a file's start, in which a declared file size is searched
_TS_PACKET_SIZES = (188, 192, 204)  # plain, with Blu-ray's 4-byte prefix, and with DVB's 16-byte suffix
_TS_SYNC_BYTE = 0x47
_TS_TAIL_PACKET_COUNT = 4096  # in which the last video packet is searched
_MAX_TAIL_FRAME_COUNT = 2000
_MATROSKA_SEGMENT_ID = 0x18538067
_ASF_FILE_PROPERTIES_ID = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
_MP4_MEDIA_BOXES = (b"mdat", b"moof", b"moov")
_DURATION_TOLERANCE_SECONDS = 0.5  # a muxer may omit the duration of the last packet


def is_file_truncated(path: Path, format_name: str) -> bool:
    """Return whether the file at `path`, in FFmpeg's format `format_name`, ends before its structure does."""
    check = _CHECKS_BY_FORMAT.get(format_name.partition(",")[0])
    if check is None or not path.is_file():  # a pipe cannot be read twice
        return False
    with path.open("rb") as file:
        return check(file, path.stat().st_size)


def is_download_truncated(container: InputContainer, end_time: float) -> bool:
    """Return whether `container`, a file on a web server whose last packet ends at `end_time` seconds, is truncated."""
    size = container.size or 0
    if container.format.name == "mpegts":
        return size > 0 and all(size % packet_size for packet_size in _TS_PACKET_SIZES)
    declared_duration = (container.duration or 0) / av.time_base
    return container.format.name == "matroska,webm" and end_time < declared_duration - _DURATION_TOLERANCE_SECONDS


def _read_at(file: BinaryIO, offset: int, byte_count: int) -> bytes:
    file.seek(max(offset, 0))
    return file.read(byte_count)


def _is_matroska_truncated(file: BinaryIO, size: int) -> bool:
    """Walk the EBML elements. A live muxer leaves the size of a segment or cluster unknown, so those are entered."""
    offset = 0
    while offset < size:
        fields = []
        for _ in "id", "size":
            header = _read_at(file, offset, 8)
            if not header:
                return True
            length = 9 - header[0].bit_length()
            fields.append(int.from_bytes(header[:length]))
            offset += length
        value_mask = (1 << 7 * length) - 1
        element_id, element_size = fields[0], fields[1] & value_mask
        if element_size != value_mask:  # all ones means unknown
            offset += element_size
            if element_id == _MATROSKA_SEGMENT_ID:
                break
    return offset > size


def _is_mpegts_truncated(file: BinaryIO, size: int) -> bool:
    """A complete file ends with a whole packet and a whole frame. A capture may start with a partial packet."""

    def has_packets_at(offset: int, packet_size: int) -> bool:
        return set(_read_at(file, offset, 3 * packet_size)[::packet_size]) == {_TS_SYNC_BYTE}

    for packet_size in _TS_PACKET_SIZES:
        prefix_size = 4 if packet_size == 192 else 0
        ends_with_packet = has_packets_at(size - 3 * packet_size + prefix_size, packet_size)
        if ends_with_packet or (size % packet_size == 0 and has_packets_at(prefix_size, packet_size)):
            tail = _read_at(file, size - _TS_TAIL_PACKET_COUNT * packet_size, _TS_TAIL_PACKET_COUNT * packet_size)
            offsets = range(len(tail) - packet_size + prefix_size, -1, -packet_size)
            return _is_last_frame_truncated(file.name, (tail[offset : offset + 6] for offset in offsets))
    return True


def _is_last_frame_truncated(path: str, reversed_ts_headers: Iterable[bytes]) -> bool:
    """Return whether the MPEG-TS file at `path` ends within an H.264 or H.265 frame, whose length it does not store.

    The decoders can read zeros past the end of such a frame without an error. Bytes after a complete frame have no
    effect, so it is truncated if appending some changes its pixels.
    """
    with av.open(f"file:{path}") as container:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context.name not in ("h264", "hevc"):
            return False
        header = next((each for each in reversed_ts_headers if int.from_bytes(each[1:3]) & 0x1FFF == stream.id), None)
        if header and _has_stuffing(header):  # which fills the last packet of nearly every complete frame
            return False
        tail = _read_last_gops(container, stream)
        if not tail:
            return False
        *packets, last_packet = map(bytes, tail)
        hashes = _hash_frames(stream, [*packets, last_packet])
        if hashes != _hash_frames(stream, [*packets, last_packet + b"\xa5" * 256]):
            return True
        # H.265 silently skips a frame that ends within its headers, but also one that precedes the first keyframe.
        is_decodable = (tail[-1].pts or 0) >= (tail[0].pts or 0)
        is_hevc = stream.codec_context.name == "hevc"
        return is_hevc and is_decodable and len(hashes) == len(_hash_frames(stream, packets))


def _has_stuffing(ts_header: bytes) -> bool:
    has_adaptation_field, length, flags = ts_header[3] & 0x20, *ts_header[4:6]
    used_length = 7 if flags & 0x10 else 1 if flags else 0  # the flags, and a clock reference of 6 bytes
    return bool(has_adaptation_field) and (length == 0 or (length > used_length and not flags & 0x0F))


def _read_last_gops(container: InputContainer, stream: av.VideoStream) -> list[av.Packet[Any]]:
    """Return the packets of the last two GOPs, as a frame may refer to the previous GOP; or none above a limit."""
    packets: list[av.Packet[Any]] = []
    gop_start = 0
    for packet in container.demux(stream):
        if packet.is_keyframe:
            del packets[:gop_start]
            gop_start = len(packets)
        if packet.size:
            packets.append(packet)
        if len(packets) > _MAX_TAIL_FRAME_COUNT:
            return []
    return packets


def _hash_frames(stream: av.VideoStream, packets: Sequence[bytes]) -> list[int]:
    """Return an item for each frame: a hash if the last of `packets` can affect the frame, and otherwise 0."""
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(stream.codec_context.name, "r"))
    decoder.extradata, decoder.thread_count = stream.codec_context.extradata, 1
    decoder.options = {"ec": "0", "flags2": "+showall"}  # no error concealment, and no wait for a recovery point
    hashes = []
    for index, packet in enumerate((*map(av.Packet, packets), None), 1):
        with suppress(av.InvalidDataError):
            for frame in decoder.decode(packet):
                hashes.append(zlib.crc32(frame.to_ndarray(format="yuv444p").tobytes()) if index >= len(packets) else 0)
    return hashes


def _is_mp4_truncated(file: BinaryIO, size: int) -> bool:
    offset = 0
    while offset + 8 <= size:
        box_size, box_type, large_size = struct.unpack(">I4sQ", _read_at(file, offset, 16).ljust(16, b"\0"))
        box_size = large_size if box_size == 1 else box_size
        if box_size < 8:  # 0 means "to the end of the file"
            return False
        offset += box_size
        if offset > size:
            return box_type in _MP4_MEDIA_BOXES  # phones append trailers that are not boxes
    return False


def _is_avi_truncated(file: BinaryIO, size: int) -> bool:
    offset = 0
    while (header := _read_at(file, offset, 8)).startswith(b"RIFF"):  # there is one RIFF chunk per gigabyte
        chunk_size = int.from_bytes(header[4:], "little")
        if chunk_size == 0xFFFFFFFF:  # written to a pipe
            return False
        if offset + chunk_size > size:  # some cameras count the chunk's 8-byte header in its size
            return True
        offset += 8 + chunk_size + chunk_size % 2
    return False


def _is_flv_truncated(file: BinaryIO, size: int) -> bool:
    match = re.search(rb"\x08filesize\x00(.{8})", file.read(_HEADER_BYTES), re.DOTALL)
    return match is not None and struct.unpack(">d", match[1])[0] > size


def _is_asf_truncated(file: BinaryIO, size: int) -> bool:
    properties = file.read(_HEADER_BYTES).partition(_ASF_FILE_PROPERTIES_ID)[2]
    file_size, flags = (int.from_bytes(field, "little") for field in (properties[24:32], properties[72:76]))
    return file_size > size and not flags & 1  # a broadcast's size is invalid


def _is_ogg_truncated(file: BinaryIO, size: int) -> bool:
    """The last page must be complete and have the end-of-stream flag."""
    max_page_size = 65307
    page = b"OggS\0" + _read_at(file, size - max_page_size, max_page_size).rpartition(b"OggS\0")[2]
    if len(page) < 27:
        return True
    header_size = 27 + page[26]
    return not page[5] & 4 or header_size + sum(page[27:header_size]) > len(page)


def _is_y4m_truncated(file: BinaryIO, size: int) -> bool:
    with av.open(f"file:{file.name}") as container:
        frame_size = next(container.demux()).size
    file.readline()
    while file.readline(_HEADER_BYTES):  # "FRAME", and optional parameters
        file.seek(frame_size, 1)
    return file.tell() > size


def _is_mjpeg_truncated(file: BinaryIO, size: int) -> bool:
    """The last image must have its end-of-image marker. Cameras pad after it."""
    tail = _read_at(file, size - _HEADER_BYTES, _HEADER_BYTES).rstrip(b"\0")
    return bool(tail) and tail.rfind(b"\xff\xd9") <= tail.rfind(b"\xff\xd8")


_CHECKS_BY_FORMAT: dict[str, Callable[[BinaryIO, int], bool]] = {
    "matroska": _is_matroska_truncated,
    "mpegts": _is_mpegts_truncated,
    "mov": _is_mp4_truncated,
    "avi": _is_avi_truncated,
    "flv": _is_flv_truncated,
    "asf": _is_asf_truncated,
    "ogg": _is_ogg_truncated,
    "yuv4mpegpipe": _is_y4m_truncated,
    "mjpeg": _is_mjpeg_truncated,
    "jpeg_pipe": _is_mjpeg_truncated,
}
