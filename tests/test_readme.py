import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from skimage import data

from tests.training.synthetic_dataset import write_shapes
from tests.video.factories import write_video

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def get_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[0].read_text(), re.S)


def test_readme_examples_run(shared, tmp_path):
    (tmp_path / "best.onnx").symlink_to(shared / "models/onnx/yolox-nano.onnx")
    Image.fromarray(data.astronaut()).save(tmp_path / "photo.jpg")
    write_shapes(tmp_path / "pets", train=2, val=1)
    write_video(tmp_path / "clip.mp4", [data.astronaut()] * 3)

    def run_python(*arguments):
        return subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout

    for line in "".join(get_code_blocks("sh")).splitlines():
        if line.startswith("fyolo"):
            run_python("-m", *shlex.split(line, comments=True))
    for output_path in ("found/photo.jpg", "found/clip.mp4", "best.safetensors", "robot/fyolo.c"):
        assert (tmp_path / output_path).is_file()
    [program] = get_code_blocks("python")
    assert run_python("-c", program).startswith(b"person")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_exist(page):
    for link in re.findall(r'(?:\]\(|src=")([^:)"]+)[)"]', page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings], link
