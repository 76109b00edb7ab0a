"""A mock of `rpicam-vid` with two cameras, which writes three red frames and then stalls.

It follows rpicam-apps: the yuv420 codec is full-range BT.601, buffers are written with their row padding (a Pi 5's
here), and an exception is printed as "ERROR: *** ... ***".
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
for name, default in {
    "camera": 0,
    "width": 640,
    "height": 480,
    "framerate": 30.0,
    "timeout": 5000,
    "verbose": 1,
}.items():
    parser.add_argument(f"--{name}", type=type(default), default=default)
parser.add_argument("--codec", default="h264")
parser.add_argument("--output")
parser.add_argument("--nopreview", action="store_true")
parser.add_argument("--flush", action="store_true")
options = parser.parse_args()
Path(sys.argv[0]).with_suffix(".json").write_text(json.dumps({**vars(options), "pid": os.getpid()}))

assert (options.codec, options.output, options.timeout, options.nopreview) == ("yuv420", "-", 0, True)
if options.camera >= 2:
    print("ERROR: *** selected camera is not available ***", file=sys.stderr)
    sys.exit(255)
luma_size = -(-options.width // 128) * 128 * options.height
for _ in range(3):
    sys.stdout.buffer.write(bytes([87] * luma_size + [96] * (luma_size // 4) + [223] * (luma_size // 4)))
    sys.stdout.buffer.flush()
time.sleep(10)
