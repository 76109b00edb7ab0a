"""Runs Darknet in a subprocess, because it links a second OpenCV and calls exit() on any error."""

import subprocess
import sys
from ctypes import CDLL, POINTER, Structure, byref, c_float, c_int, c_void_p
from pathlib import Path

import numpy as np

LIBRARY = Path("/usr/lib/darknet/libdarknet.so")


class Detection(Structure):
    _fields_ = (
        ("box", c_float * 4),
        ("classes", c_int),
        ("scores", POINTER(c_float)),
        ("mask", c_void_p),
        ("objectness", c_float),
        ("sort_class", c_int),
    )


def run_darknet(cfg, weights, pixels, classes, directory):
    """Return the last layer's flattened output; every box's center and size as fractions; every box's scores."""
    np.save(directory / "image.npy", np.ascontiguousarray(pixels.transpose(2, 0, 1) / np.float32(255)))
    subprocess.run([sys.executable, __file__, cfg, weights, str(classes), directory], check=True, capture_output=True)
    with np.load(directory / "results.npz") as results:
        return results["output"], results["boxes"], results["scores"]


def main(cfg, weights, classes, directory):
    darknet = CDLL(LIBRARY)
    darknet.load_network.restype = c_void_p
    darknet.network_predict.restype = POINTER(c_float)
    darknet.get_network_boxes.restype = POINTER(Detection)
    image, count = np.load(Path(directory, "image.npy")), c_int()
    net = c_void_p(darknet.load_network(cfg.encode(), weights.encode(), 0))
    darknet.set_batch_network(net, 1)
    output = darknet.network_predict(net, c_void_p(image.ctypes.data))[: darknet.network_outputs(net)]
    _, height, width = image.shape
    results = darknet.get_network_boxes(net, width, height, c_float(-1), c_float(0), None, 1, byref(count))[
        : count.value
    ]
    boxes, scores = (
        [detection.box[:] for detection in results],
        [detection.scores[: int(classes)] for detection in results],
    )
    np.savez(Path(directory, "results.npz"), output=output, boxes=boxes, scores=scores)


if __name__ == "__main__":
    main(*sys.argv[1:])
