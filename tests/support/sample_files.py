"""The frozen sample files, and made-up entries for a device that doesn't exist."""

from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st

from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.entry import Entry
from foretune.kernels.problem import Problem

DEVICE = DeviceModel("cuda", "Fictional GPU (sample data)", "sm_90", 100)
CONFIG_SAMPLE = Path(__file__).parents[1] / "samples" / DEVICE.file_name
WORKLOAD_SAMPLE = CONFIG_SAMPLE.with_name("workload.json")
CURRENT = {"kernel_hash": "0123456789abcdef", "compiler": "triton 0.0.0"}


def made_up_entry(size=4096, op="relu", dtype="float16", threads=128, strategy="direct", **fields):
    config = {"strategy": strategy, "threads": threads, "elements_per_thread": 1}
    return Entry(Problem(op, dtype, (size,)), config, **fields)


def edited_copy(sample, folder, old="", new=""):
    """A copy of `sample` in `folder`, with the first `old` replaced."""
    text = sample.read_text()
    assert old in text
    path = folder / sample.name
    path.write_text(text.replace(old, new, 1))
    return path


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


# A short alphabet of the troublesome characters: Hypothesis takes seconds to index all of Unicode.
texts = st.text(st.sampled_from('ab_ "\\/[{,:\n\0\x1bé\u2028😀'), max_size=6)
knobs = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
json_values = st.recursive(knobs, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=4)
