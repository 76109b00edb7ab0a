"""fyolo serve"""

from contextlib import suppress
from typing import Annotated

from typer import Option

import fyolo
from fyolo.cli import detection_options, options
from fyolo.cli.console import log_message, print_line
from fyolo.errors import require_extra

QUEUE_LENGTH_PER_CORE = 8


def serve(
    model: options.Model = None,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="The bind address. Any but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 selects a free port.")] = 8091,
    token: Annotated[
        str | None,
        Option(metavar="SECRET", envvar="FYOLO_TOKEN", help="Require this token. Other users can see a command line."),
    ] = None,
    no_token: Annotated[bool, Option("--no-token", help="Serve any address without a token.")] = False,
    conf: detection_options.Conf = 0.25,
    iou: detection_options.Iou = 0.45,
    max_det: Annotated[
        int | None, Option(metavar="N", help="The maximum number of boxes. Default: 300, or 20 for DeepStack.")
    ] = None,
    classes: detection_options.Classes = None,
    slice: detection_options.Slice = None,
    max_body_mb: Annotated[int, Option(metavar="N", min=1, help="Reject a larger request body.")] = 32,
    max_megapixels: Annotated[int, Option(metavar="N", min=1, help="Reject a larger image.")] = 52,
    max_queue: Annotated[
        int | None, Option(metavar="N", min=0, help="Answer 503 while this many requests wait. Default: 8 per core.")
    ] = None,
    weights: options.Weights = None,
    names: options.Names = None,
    imgsz: options.Imgsz = None,
    preprocess: options.Preprocess = None,
    engine: options.Engine = None,
    precision: options.Precision = None,
    threads: options.Threads = 1,
    target: options.Target = None,
) -> None:
    """Serve detection over HTTP, also to Frigate and Home Assistant."""
    from fyolo.parallel import get_core_count

    with require_extra("serve"):
        from fyolo.server.access import AccessPolicy
        from fyolo.server.app import Application, Limits
        from fyolo.server.endpoints import Endpoints
        from fyolo.server.listener import create_server, get_url, open_listener

    with open_listener(host, port) as listener:
        access = AccessPolicy.from_options(listener.getsockname()[0], token, no_token)
        detector = fyolo.load(model, weights, names, imgsz, engine, precision, threads, target, preprocess)
        provided_options = {"conf": conf, "iou": iou, "max_det": max_det, "classes": classes or None, "slice": slice}
        defaults = {name: value for name, value in provided_options.items() if value is not None}
        endpoints = Endpoints(detector, defaults, max_megapixels * 10**6)
        queue_length = QUEUE_LENGTH_PER_CORE * get_core_count() if max_queue is None else max_queue
        server = create_server(
            Application(endpoints, access, Limits(detector.workers, queue_length, max_body_mb * 10**6))
        )
        authorization = ' -H "Authorization: Bearer $FYOLO_TOKEN"' if access.token else ""
        log_message(
            f"Ctrl-C stops the server. Try: curl{authorization} -F image=@photo.jpg {get_url(listener)}/v1/detect"
        )
        with suppress(KeyboardInterrupt):
            print_line(get_url(listener))
            server.run([listener])
