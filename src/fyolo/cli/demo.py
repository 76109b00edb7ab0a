"""fyolo demo"""

import os
import sys
from contextlib import suppress
from typing import Annotated

from typer import Option

from fyolo.cli import options
from fyolo.cli.console import log_message, print_line


def demo(
    model: options.Model = None,
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="Default: any free port.", show_default=False)] = 0,
    browser: Annotated[bool, Option(help="Whether to open the page, if there is a display.")] = True,
    precision: options.Precision = None,
    weights: options.Weights = None,
    names: options.Names = None,
    imgsz: options.Imgsz = None,
    preprocess: options.Preprocess = None,
) -> None:
    """Serve a page that runs the model in your browser, on a camera, an image or a video."""
    import threading
    import webbrowser

    from fyolo.exporters.web import build_web_files
    from fyolo.exporters.web.server import FileServer
    from fyolo.model.opening import open_model
    from fyolo.runtime.native import choose_precision

    loaded_model = open_model(model, weights, names, imgsz, preprocess)
    files = build_web_files(loaded_model, choose_precision(loaded_model, precision))
    with FileServer(files, port) as server, suppress(KeyboardInterrupt):
        port = server.server_port
        log_message(
            f"Only this machine can reach the page. From another one: ssh -L {port}:127.0.0.1:{port} THIS_MACHINE"
        )
        log_message("Ctrl-C stops it.")
        print_line(server.url)
        if browser and _has_display():
            # Some browsers return only once they are closed.
            threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
        server.serve_forever()


def _has_display() -> bool:
    """Without a display, `webbrowser` would start a text browser in the terminal."""
    return sys.platform in ("darwin", "win32") or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
