import runpy

import pytest

from foretune.kernels.triton_kernels.source import source_hash

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.triton

SOURCE = """
import triton
import triton.language as tl

SCALE = tl.constexpr(2)
UNUSED = tl.constexpr(5)

@triton.jit
def kernel(x, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(x + i, outer(tl.load(x + i)))

@triton.jit
def outer(v):
    return inner(v) + 1

@triton.jit
def inner(v):
    return v * SCALE

@triton.jit
def unrelated(v):
    return v - 7
"""


def hash_of(path, source):
    path.write_text(source)
    return source_hash(runpy.run_path(str(path))["kernel"])


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("arange(0", "arange(1", True),
        ("+ 1", "+ 2", True),
        ("v * SCALE", "v / SCALE", True),
        ("constexpr(2)", "constexpr(3)", True),
        ("constexpr(5)", "constexpr(6)", False),
        ("- 7", "- 8", False),
        ("import triton\n", "import triton\n\n\n", False),
        ("    i = ", '    """Words."""\n    # More words.\n    i  =  ', False),
    ],
)
def test_hash_follows_the_code_that_runs_and_nothing_else(tmp_path, old, new, changes):
    edited = SOURCE.replace(old, new)
    assert edited != SOURCE
    assert (hash_of(tmp_path / "a.py", SOURCE) != hash_of(tmp_path / "b.py", edited)) == changes


def test_hash_is_the_same_in_the_interpreter(tmp_path):
    compiled = hash_of(tmp_path / "a.py", SOURCE)
    interpreted = SOURCE.replace("@triton.jit", "@InterpretedFunction")
    header = "from triton.runtime.interpreter import InterpretedFunction"
    assert hash_of(tmp_path / "b.py", header + interpreted) == compiled
