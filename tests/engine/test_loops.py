"""The compiled loops as machine code: their bounds, their types and Numba's cache of them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from running import PATIENCE

import fedsim

pytest.importorskip("numba", reason="the CPU's kernels need Numba")
from fedsim.engine.stacked.cpu import lanes, loops

PACKAGE = Path(fedsim.__file__).parent
POOLS = """
import torch
from fedsim.engine.stacked.cpu import pooled
images = torch.arange(4.0, requires_grad=True).view(2, 2).expand(1, 1, 16, 2, 2)
print(pooled.conv2d(images, torch.ones(1, 16, 16, 1, 1), None, (0, 0), lambda: images).max().item())
"""
# Python finds its temporary folder by writing to it, once. That must precede the limit, since torch
# imports dill wherever it is installed, and dill asks for the folder as it is imported.
NO_ROOM = """
import resource, tempfile
tempfile.gettempdir()
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
"""


def python(*words, cwd, **env):
    env = os.environ | {"NUMBA_CACHE_DIR": str(cwd / "cache")} | env
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=3 * PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_loop_stays_in_bounds_and_has_one_signature(tmp_path):
    chosen = "not one_thread and not without_numba"
    tests = Path(__file__).with_name("test_kernels.py"), "-k", chosen, "-p", "no:cacheprovider"
    python("-m", "pytest", *tests, cwd=tmp_path, NUMBA_BOUNDSCHECK="1")
    count = sum(path.read_text().count("\n@loop\n") for path in PACKAGE.glob("engine/stacked/cpu/*.py"))
    # An index for each loop, and a file of code for each signature.
    assert [len(list(tmp_path.rglob(pattern))) for pattern in ("*.nbi", "*.nbc")] == [count, count]


def test_a_change_to_an_inlined_file_takes_effect_even_on_a_full_disk(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "fedsim", ignore=shutil.ignore_patterns("__pycache__"))
    assert float(python("-c", POOLS, cwd=tmp_path)) == 3
    assert list(tmp_path.rglob("*.nbc"))
    inlined = copy / "engine/stacked/cpu/lanes.py"
    inlined.write_text(inlined.read_text().replace('">"', '"<"'))
    assert float(python("-c", NO_ROOM + POOLS, cwd=tmp_path)) == 0


@pytest.mark.parametrize("values", [torch.ones(8, dtype=torch.float64), torch.ones(16)[::2]])
def test_vectors_are_never_read_from_other_memory_than_dense_fp32(values):
    @loops.loop
    def clear(low, high, array):
        lanes.store(array, 0, lanes.filled(0, 8))

    with pytest.raises(TypeError, match="contiguous fp32"):
        clear(1, values)
