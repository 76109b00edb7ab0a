"""Measure `fyolo serve`: its added latency, its throughput, and its memory under overload. Linux only.

    python -m benchmarks.serve [MODEL]

The clients run on the server's cores, so they use raw sockets to take little CPU time.
"""

import io
import re
import resource
import selectors
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import skimage.data
import urllib3
from PIL import Image

import fyolo
from fyolo.parallel import get_core_count

LATENCY_RUN_COUNT, ROUND_COUNT, ROUND_SECONDS = 500, 5, 1.5
CLIENT_COUNT, OVERLOAD_CLIENT_COUNT, IDLE_CONNECTION_COUNT = 8, 400, 1000
MODEL = sys.argv[1] if len(sys.argv) > 1 else "m3-fast"

load_detector = cache(fyolo.load)


def encode_requests(jpeg: bytes) -> dict[str, bytes]:
    """Return the HTTP request for each path: the image as the body, and Frigate's form."""
    form = urllib3.encode_multipart_formdata({"api_key": "", "image": ("image", jpeg)})
    header = "POST {} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {}\r\nContent-Length: {}\r\n\r\n"
    return {
        path: header.format(path, content_type, len(body)).encode() + body
        for path, (body, content_type) in {"/v1/detect": (jpeg, "image/jpeg"), "/v1/vision/detection": form}.items()
    }


def read_status(connection: socket.socket) -> int:
    response = b""
    while not response.endswith(b"}") or response.count(b"{") != response.count(b"}"):
        if not (chunk := connection.recv(65536)):
            raise ConnectionError("The server closed the connection.")
        response += chunk
    return int(response[9:12])


def measure_ms(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return (time.perf_counter() - start) * 1000


def report_latency(address: tuple[str, int], jpeg: bytes) -> None:
    def send_request(request: bytes) -> None:
        connection.sendall(request)
        assert read_status(connection) == 200

    with socket.create_connection(address) as connection:
        for path, request in encode_requests(jpeg).items():
            runs = [
                (measure_ms(load_detector(MODEL), jpeg), measure_ms(send_request, request))
                for _ in range(LATENCY_RUN_COUNT)
            ]
            direct_ms, served_ms = map(median, zip(*runs, strict=True))
            print(f"{path}: {served_ms:.2f} ms, in process {direct_ms:.2f} ms, added {served_ms - direct_ms:.2f} ms")


def measure_direct_rate(jpeg: bytes) -> float:
    detector, image_count = load_detector(MODEL), 0
    start = time.perf_counter()
    while (seconds := time.perf_counter() - start) < ROUND_SECONDS:
        detector(jpeg)
        image_count += 1
    return image_count / seconds


def measure_served_rates(address: tuple[str, int], request: bytes, client_count: int) -> dict[int, float]:
    """Return the responses per second by status. Each client sends its next request as soon as it has a response."""
    statuses: Counter[int] = Counter()
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        connections = [stack.enter_context(socket.create_connection(address)) for _ in range(client_count)]
        start = time.perf_counter()
        for connection in connections:
            selector.register(connection, selectors.EVENT_READ, connection)
            connection.sendall(request)
        while selector.get_map():
            for key, _ in selector.select():
                statuses[read_status(key.data)] += 1
                if time.perf_counter() - start < ROUND_SECONDS:
                    key.data.sendall(request)
                else:
                    selector.unregister(key.data)
        seconds = time.perf_counter() - start
    return {status: count / seconds for status, count in statuses.items()}


def report_throughput(address: tuple[str, int], jpeg: bytes) -> None:
    """The baseline is one process per core that calls the detector in a loop, so it shares no GIL."""
    core_count = get_core_count()
    with ProcessPoolExecutor(core_count) as pool:
        list(pool.map(measure_direct_rate, [jpeg] * core_count))  # loads the detectors
        for path, request in encode_requests(jpeg).items():
            rounds = [
                (
                    sum(pool.map(measure_direct_rate, [jpeg] * core_count)),
                    measure_served_rates(address, request, CLIENT_COUNT)[200],
                )
                for _ in range(ROUND_COUNT)
            ]
            direct_rate, served_rate = map(median, zip(*rounds, strict=True))
            print(
                f"{path}, {CLIENT_COUNT} clients: {served_rate:.0f} images/s, {core_count} processes "
                f"{direct_rate:.0f} images/s, {served_rate / direct_rate:.0%}"
            )


def read_memory_mb(pid: int) -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


def report_overload(address: tuple[str, int], jpeg: bytes, pid: int) -> None:
    request = encode_requests(jpeg)["/v1/vision/detection"]
    print(f"Before overload: {read_memory_mb(pid):.0f} MB")
    for _ in range(ROUND_COUNT):
        rates = measure_served_rates(address, request, OVERLOAD_CLIENT_COUNT)
        responses = ", ".join(f"{rate:.0f}/s of status {status}" for status, rate in sorted(rates.items()))
        print(f"{OVERLOAD_CLIENT_COUNT} clients: {responses}, {read_memory_mb(pid):.0f} MB")


def main() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    Image.fromarray(skimage.data.astronaut()).resize((320, 320)).save(encoded := io.BytesIO(), "JPEG")
    jpeg, command = encoded.getvalue(), [sys.executable, "-m", "fyolo", "serve", "--port", "0", "--model", MODEL]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, ExitStack() as stack:
        stack.callback(server.terminate)
        assert server.stdout
        address = "127.0.0.1", urlsplit(server.stdout.readline().strip()).port or sys.exit("The server did not start.")
        report_latency(address, jpeg)
        report_throughput(address, jpeg)
        report_overload(address, jpeg, server.pid)
        for _ in range(IDLE_CONNECTION_COUNT):
            stack.enter_context(socket.create_connection(address))
        print(f"With {IDLE_CONNECTION_COUNT} idle connections:")
        report_latency(address, jpeg)


if __name__ == "__main__":
    main()
