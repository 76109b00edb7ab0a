"""Tiny datasets in every format. Each contains the same object: a dog at `DOG` in a 200x100 image."""

import io
import json
import zlib

import numpy as np
from PIL import Image

DOG = [20, 10, 120, 60]
ROW = "1 0.35 0.35 0.5 0.5\n"
YAML = "train: images/train\nval: images/val\nnames: [cat, dog]\n"
IMAGE = object()


def make_image(seed=0, size=(200, 100), orientation=1):
    exif = Image.Exif()
    exif[0x0112] = orientation
    blocks = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8))
    blocks.resize(size).save(content := io.BytesIO(), "JPEG", exif=exif)
    return content.getvalue()


def write_files(root, files):
    """Write `files` under `root`. A value is text, bytes, a JSON dict, or `IMAGE` for an image seeded by its name."""
    for name, content in files.items():
        if content is IMAGE:
            content = make_image(zlib.crc32(name.encode()))
        elif isinstance(content, dict):
            content = json.dumps(content, indent=1)
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def make_yolo_files(row=ROW, yaml=YAML):
    images = {"images/train/a.jpg": IMAGE, "images/val/b.jpg": IMAGE}
    return {"data.yaml": yaml, **images, "labels/train/a.txt": ROW, "labels/val/b.txt": row}


def make_darknet_files(val_list="data/obj/b.jpg\n"):
    return {
        "obj.data": "classes = 2\ntrain = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names\nbackup = b/\n",
        "obj.names": "cat\ndog\n",
        "train.txt": "data/obj/a.jpg\n",
        "test.txt": val_list,
        **{"obj/a.jpg": IMAGE, "obj/a.txt": ROW, "obj/b.jpg": IMAGE, "obj/b.txt": ROW},
    }


def make_voc_object(name="dog", xyxy=(21, 11, 120, 60), extra=""):
    box = "".join(
        f"<{tag}>{coordinate}</{tag}>" for tag, coordinate in zip(("xmin", "ymin", "xmax", "ymax"), xyxy, strict=True)
    )
    return f"<object>\n{extra}<name>{name}</name>\n<bndbox>{box}</bndbox>\n</object>\n"


def make_voc_xml(*objects, size=(200, 100)):
    return (
        '<?xml version="1.0"?>\n<annotation>\n<filename>wrong.jpg</filename><path>C:\\wrong.jpg</path>\n'
        f"<size><width>{size[0]}</width><height>{size[1]}</height></size>\n"
        f"{''.join(objects or [make_voc_object()])}</annotation>\n"
    )


def make_voc_files(xml=None):
    return {
        **{"JPEGImages/a.jpg": IMAGE, "Annotations/a.xml": make_voc_xml(make_voc_object("cat"))},
        **{"JPEGImages/b.jpg": IMAGE, "Annotations/b.xml": make_voc_xml() if xml is None else xml},
        **{"ImageSets/Main/train.txt": "a\n", "ImageSets/Main/val.txt": "b\n"},
    }


def make_coco_json(file_name="b.jpg", ids=(("cat", 1), ("dog", 2)), **annotation):
    dog = {"id": 1, "image_id": 42, "category_id": dict(ids)["dog"], "bbox": [20, 10, 100, 50]}
    return {
        "images": [{"id": 42, "file_name": file_name, "width": 200, "height": 100}],
        "annotations": [dog | annotation],
        "categories": [{"id": category_id, "name": name} for name, category_id in ids],
    }


def make_coco_files(val=None):
    return {
        **{"train2017/a.jpg": IMAGE, "annotations/instances_train2017.json": make_coco_json("a.jpg")},
        **{"val2017/b.jpg": IMAGE, "annotations/instances_val2017.json": val or make_coco_json()},
    }


def list_objects(dataset, split=None):
    """Return the class name and xyxy box of every object in `split`."""
    return [
        (dataset.names[class_id], xyxy.round(6).tolist())
        for sample in dataset.split(split)
        for class_id, xyxy in zip(sample.class_id, sample.xyxy, strict=True)
    ]


def list_problem_kinds(dataset, split=None):
    return [problem.kind for problem in (*dataset.problems, *dataset.read_split(split).problems)]
