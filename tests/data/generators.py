"""Write one list of labeled images in every format. `benchmarks/dataset_scaling.py` uses these too."""

import io
from collections import defaultdict
from pathlib import PurePosixPath
from typing import NamedTuple

from PIL import Image

from tests.data.factories import make_voc_object, make_voc_xml

NAMES = ("cat", "dog")
WIDTH, HEIGHT = 64, 32


class Item(NamedTuple):
    split: str
    path: PurePosixPath  # relative to `images`
    objects: list[tuple[int, tuple[int, int, int, int]]]  # class id and xyxy


def encode_png():
    Image.new("RGB", (WIDTH, HEIGHT)).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def group_by_split(items):
    splits = defaultdict(list)
    for item in items:
        splits[item.split].append(item)
    return splits.items()


def make_lists(items, file_template, format_line):
    return {file_template.format(name): "\n".join(map(format_line, group)) for name, group in group_by_split(items)}


def make_yolo_labels(items):
    return {
        f"labels/{item.path.with_suffix('.txt')}": "".join(
            f"{id} {(x0 + x1) / 2 / WIDTH} {(y0 + y1) / 2 / HEIGHT} {(x1 - x0) / WIDTH} {(y1 - y0) / HEIGHT}\n"
            for id, (x0, y0, x1, y1) in item.objects
        )
        for item in items
    } | make_lists(items, "{}.txt", lambda item: f"/home/user/set/images/{item.path}")


def make_yolo(items):
    return make_yolo_labels(items) | {"data.yaml": "train: train.txt\nval: val.txt\nnames: [cat, dog]"}


def make_darknet(items):
    settings = "train = train.txt\nvalid = val.txt\nnames = obj.names"
    return make_yolo_labels(items) | {"obj.data": settings, "obj.names": "\n".join(NAMES)}


def make_yolo_directory(items):
    return make_yolo_labels(items) | {"classes.txt": "\n".join(NAMES)}


def make_voc(items):
    return {
        f"Annotations/{item.path.with_suffix('.xml')}": make_voc_xml(
            *(make_voc_object(NAMES[id], (x0 + 1, y0 + 1, x1, y1)) for id, (x0, y0, x1, y1) in item.objects),
            size=(WIDTH, HEIGHT),
        )
        for item in items
    } | make_lists(items, "ImageSets/Main/{}.txt", lambda item: str(item.path.with_suffix("")))


def make_labelme(items):
    return {
        f"images/{item.path.with_suffix('.json')}": {
            "shapes": [
                {"label": NAMES[id], "points": [xyxy[:2], xyxy[2:]], "shape_type": "rectangle"}
                for id, xyxy in item.objects
            ]
        }
        for item in items
    } | make_lists(items, "{}.txt", lambda item: f"images/{item.path}")


def make_coco(items):
    return {
        f"annotations/instances_{name}.json": {
            "images": [{"id": index, "file_name": str(item.path)} for index, item in enumerate(group)],
            "categories": [{"id": id, "name": name} for id, name in enumerate(NAMES)],
            "annotations": [
                {"image_id": index, "category_id": id, "bbox": [x0, y0, x1 - x0, y1 - y0]}
                for index, item in enumerate(group)
                for id, (x0, y0, x1, y1) in item.objects
            ],
        }
        for name, group in group_by_split(items)
    }


def make_cvat(items):
    images = (
        f'<image name="{item.path}" subset="{item.split}">'
        + "".join(
            '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(NAMES[id], *xyxy)
            for id, xyxy in item.objects
        )
        + "</image>"
        for item in items
    )
    return {"annotations.xml": f"<annotations><version>1.1</version>{''.join(images)}</annotations>"}


GENERATORS = {
    "YOLO": make_yolo,
    "Darknet": make_darknet,
    "YOLO without YAML": make_yolo_directory,
    "VOC": make_voc,
    "LabelMe": make_labelme,
    "COCO": make_coco,
    "CVAT": make_cvat,
}
