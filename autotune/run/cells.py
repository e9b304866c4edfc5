"""An entry as a row, alike in the tables of `tune` and `show`."""

from foretune.autotune.review.figures import config_cell, problem_cells, ratio, time_cell
from foretune.kernels.configs.entry import Entry

HEADERS = ("op", "dtype", "shape", "config", "us", "GB/s", "vs default", "vs torch", "use")


def entry_cells(entry: Entry, bytes_moved: int | None) -> list[str]:
    """The figures are those of our own kernel, also where calls go to torch."""
    time = entry.time_us
    bandwidth = ratio(bytes_moved and bytes_moved / 1e3, time)
    gains = (ratio(other, time) for other in (entry.default_us, entry.torch_us))
    return [
        *problem_cells(entry.problem),
        config_cell(entry),
        time_cell(time),
        f"{bandwidth:.1f}" if bandwidth else "-",
        *(f"{gain:.2f}x" if gain else "-" for gain in gains),
        entry.use,
    ]
