import signal
import socket
import subprocess
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

from tests.cli.runner import run_cli
from tests.model.test_file import VERSION_1


def test_serves_the_site_on_loopback_until_sigint():
    # A job that a shell started in the background inherits an ignored Ctrl-C.
    code = "import signal, fyolo.cli; signal.signal(signal.SIGINT, signal.default_int_handler); fyolo.cli.main()"
    command = [sys.executable, "-c", code, "demo", "--model", VERSION_1, "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as demo:
        try:
            url = urlsplit(demo.stdout.readline().strip())

            def http_get(path, **headers):
                (connection := HTTPConnection(url.netloc)).request("GET", path, headers=headers)
                with connection.getresponse() as response:
                    return response.status, response.getheader("Content-Type"), response.read()[:4]

            assert url.hostname == "127.0.0.1"
            assert http_get("/?from=here") == (200, "text/html; charset=utf-8", b"<!do")
            assert http_get("/model.wasm", Host="localhost:1234") == (200, "application/wasm", b"\0asm")
            assert http_get("/fyolo.js")[:2] == (200, "text/javascript")
            assert http_get("/../server.py")[0] == 404
            assert http_get("/model.wasm", Host="elsewhere.test")[0] == 403
        finally:
            demo.send_signal(signal.SIGINT)
        assert "Traceback" not in demo.communicate()[1]
    assert demo.returncode == 0


def test_a_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run_cli("demo", "--model", VERSION_1, "--no-browser", "--port", listener.getsockname()[1])
    assert result.exit_code == 1
    assert "Choose another --port" in result.stderr
