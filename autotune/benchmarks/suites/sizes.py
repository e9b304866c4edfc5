"""Suites that ask how a kernel's cost follows its size."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

from foretune.autotune.benchmarks.compare import SharedMemory, compare
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.memory import peak_tensor_bytes
from foretune.autotune.benchmarks.results import Chart, Row, Summary, elements, labelled, suite
from foretune.autotune.benchmarks.suites.ops import fills_a_gpu
from foretune.autotune.tables import say


def _mean_excess(ratios: list[float]) -> float:
    return geometric_mean(ratios) - 1


def _is_ragged(row: Row) -> bool:
    return bool(row["extra"] != "+0")


@suite(
    Chart("relative", "Time per element, over the round length's", "{op} {dtype}", "{extra}", "{shape}"),
    Summary("cost of a ragged length: geometric mean", "relative", _mean_excess, _is_ragged, "share"),
    Summary("cost of a ragged length: worst case", "ragged_cost", max, _is_ragged, "share"),
)
def boundary(bench: Bench) -> Iterator[Row]:
    """Does a length that is no multiple of the block cost more?"""
    # The differences in question are smaller than the noise of a few rounds.
    patient = replace(bench, rounds=bench.rounds * 5)
    for case in bench.cases(dict.fromkeys(("relu", "gelu"), ((2_048_000,),))):
        *lead, length = case.stored
        longer = {extra: case._replace(shape=(*lead, length + extra)) for extra in (0, 1, 127)}
        # Each length has the config that lookup gives it, so that a cliff in lookup shows too. They write into
        # existing outputs, since by chance malloc may reuse memory for one length and map fresh pages for the next.
        found = compare(patient, [(each, None) for each in longer.values()], relative="out")
        for (extra, each), row in zip(longer.items(), found, strict=True):
            row["relative"] *= case.traffic / each.traffic
            yield labelled(row, case, extra=f"+{extra}") | {"ragged_cost": row["relative"] - 1}


def _flatness(noun: str, figure: str) -> Summary:
    return Summary("{op} {dtype}, " + noun + ": most over least", figure, lambda each: max(each) / min(each))


@suite(
    Chart("ns_per_element", "Nanoseconds per element", "{shape}", panels="{op}", parity=None),
    _flatness("time per element", "ns_per_element"),
    _flatness("time into an existing output", "out_ns_per_element"),
    _flatness("peak memory per element", "peak_bytes_per_element"),
    Summary("64M and up, share of copy bandwidth: worst case", "of_copy", min, fills_a_gpu, "share"),
    Summary("over eager torch: worst case", "vs_torch", min),
)
def scaling(bench: Bench) -> Iterator[Row]:
    """Are time and memory per element flat, from 32M to 320M elements?"""
    wanted = bench.cases({"relu": [(millions * 2**20,) for millions in (32, 64, 128, 320)]})
    # An input, an existing output and a fresh one are 1.5 times the traffic. A timer may take copies too.
    fitting = [case for case in wanted if 4 * case.traffic <= bench.backend.free_memory(bench.device)]
    for case in itertools.filterfalse(fitting.__contains__, wanted):
        say(f"left out, for want of memory: {case}")
    for op_and_dtype in dict.fromkeys(case[:2] for case in fitting):
        cases = [case for case in fitting if case[:2] == op_and_dtype]
        for case, row in zip(cases, compare(bench, [(case, None) for case in cases]), strict=True):
            call = partial(bench.call(case), *SharedMemory(bench.device, case).inputs(case))
            row["ns_per_element"] = row["time_us"] * 1e3 / elements(row)
            row["out_ns_per_element"] = row["out_us"] * 1e3 / elements(row)
            row["peak_bytes_per_element"] = peak_tensor_bytes(call, bench.device) / elements(row)
            del call  # Its inputs would take room from the next case's.
            yield row
