"""The keywords that name a split in a file or directory name."""

import re

DEFAULT_SPLIT = "train"  # the name of the only split of a dataset that defines none
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    "trainval": "trainval",
    **dict.fromkeys(("test", "testing"), "test"),
}
NESTED_SPLITS = ({"train", "trainval"}, {"val", "trainval"})  # pairs of splits that are expected to share images


def infer_split_name(*names: str) -> str | None:
    """Return the split for the last split keyword in `names`: "val" for "valid" or "instances_val2017"."""
    words = re.findall("[a-z]+", " ".join(names).lower())
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), None)
