import subprocess
import sys

import pytest

FRAGMENTED_MEMORY_SCRIPT = """
import mmap
import fyolo
from fyolo.model.architectures import build_architecture

model = build_architecture("m1", 2, 64)
fyolo.load(model)
reserved = mmap.mmap(-1, 3 << 30, mmap.MAP_PRIVATE, prot=0)
pages = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(40_000)]
for page in pages[:40:2]:  # holes that fit the constants and not the code, which then lands beyond the reservation
    page.close()
fyolo.load(model)
"""

DISTANT_OBJECTS_SCRIPT = """
import mmap
import numpy as np
import fyolo
from fyolo.compiler import codegen, jit
from fyolo.model.architectures import build_architecture

class DistantObjects(list):
    def __iter__(self):
        for code in super().__iter__():
            for size in [3 << 30, *[1 << 20] * 500, *[mmap.PAGESIZE] * 4_499]:  # the small ones fill every hole
                reservations.append(mmap.mmap(-1, size, mmap.MAP_PRIVATE, prot=0))
            yield code

model, reservations, link_function = build_architecture("m1", 2, 64), [], jit.link_function
jit.get_or_build, codegen._INSTRUCTIONS_PER_MODULE = lambda key, build: build(), 2_000
jit.link_function = lambda objects, *arguments: link_function(DistantObjects(objects), *arguments)
fyolo.load(model).forward(np.zeros((64, 64, 3), np.uint8))
assert len(reservations) > 3 * 5_000, "the network is one object file"
"""


@pytest.mark.skipif(sys.platform != "linux", reason="arranges Linux's address space")
@pytest.mark.parametrize("script", [FRAGMENTED_MEMORY_SCRIPT, DISTANT_OBJECTS_SCRIPT], ids=["constants", "objects"])
def test_code_links_when_the_free_pages_are_gigabytes_apart(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
