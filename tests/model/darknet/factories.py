"""Small cfgs, written with spaces instead of newlines."""

import struct

import numpy as np

YOLO = "[conv] filters=14 activation=linear [yolo] classes=2 num=3 mask=2,0 anchors=4,6,9,7,15,20"
NEW_COORDS = f"{YOLO.replace('linear', 'logistic')} new_coords=1"
REGION = "[conv] filters=14 activation=linear [region] classes=2 num=2 softmax=1 anchors=1,1.5,3.2,2"


def write_cfg(directory, layers, net="height=16 width=24 channels=3"):
    path = directory / "model.cfg"
    path.write_text("\n".join(f"[net] {net} {layers}".split()) + "\n")
    return path


def write_weights(path, model, version=(0, 2, 0), counter="q"):
    values = np.concatenate([model.weights[name].ravel() for name in model.weight_layout])
    path.write_bytes(struct.pack(f"<3i{counter}", *version, 64_000) + values.tobytes())
    return path
