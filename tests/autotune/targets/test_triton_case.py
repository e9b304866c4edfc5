"""What a config of a user's kernel must pass, on a program's arguments and on those from `inputs`."""

import gc
import weakref

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from foretune.autotune.failures import failure_of  # noqa: E402
from foretune.autotune.targets.triton_case import Program  # noqa: E402
from foretune.autotune.targets.triton_kernel import InputsProblem, LaunchProblem  # noqa: E402
from foretune.autotune.verify.guarded import Guarded  # noqa: E402
from foretune.kernels.ops.registry import find  # noqa: E402
from support import user_kernels as user  # noqa: E402
from support.recording_driver import H100, interpreting  # noqa: E402
from support.user_kernels import blocks  # noqa: E402

CPU = torch.device("cpu")
either_way = pytest.mark.parametrize("in_program", [True, False], ids=["program", "inputs"])


@pytest.fixture(autouse=True)
def gpu():
    with user.own_registry(), interpreting():
        yield


def opened(kernel, configs, arguments, in_program=True, exempt=(), **options):
    """`arguments` may be a function, in which `torch.empty` is seen as it is in `inputs`."""
    make = arguments if callable(arguments) else lambda: arguments
    options = {"reference": None, "inputs": lambda *_: {"grid": (1,), **make()}} | options
    user.define(kernel, name="judged", configs=configs, **options)
    spec = find("judged")
    given = spec.launch_of((), {"grid": (1,), "warmup": False, **make()})
    place = (spec, spec.layout.problem_of(given), H100, CPU)
    subject = LaunchProblem(*place, given, Program(exempt, lambda step: None)) if in_program else InputsProblem(*place)
    subject.open()
    return subject


def failures(kernel, configs, *args, **options):
    """Each config's failure, or None."""
    subject, found = opened(kernel, configs, *args, **options), []
    for config in configs:
        try:
            found.append(subject.verify(subject.spec.candidates.knobs_of(config)))
        except Exception as error:
            found.append(failure_of(error))
    return found


def kinds(*args, **options):
    return [failure and failure.kind for failure in failures(*args, **options)]


def faults(*numbers):
    return [triton.Config({"BLOCK": 32 << i, "FAULT": number}) for i, number in enumerate(numbers)]


def doubling(n=200, **changes):
    return {"grid": user.grid, "x": torch.arange(1.0, n + 1), "out": torch.full((n,), 7.0), "n": n} | changes


@triton.jit
def one_tile(x, out, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) * 2, i < n)


@either_way
@pytest.mark.parametrize("held", [torch.zeros(200), torch.ones(200), 2 * torch.arange(1.0, 201)], ids=["0", "1", "2x"])
def test_configs_that_differ_from_a_wrong_default_are_grouped_by_agreement(in_program, held):
    found = failures(one_tile, blocks(64, 256, 128, 1024), doubling(grid=(1,), out=held), in_program)
    assert [failure and failure.kind for failure in found] == [None, *3 * ["disputed"]]
    assert found[1] == found[3] != found[2]
    assert "out: element 64 of 200 is 130" in found[1].cause
    assert ("--exempt judged:out" in found[1].cause) == in_program


@either_way
def test_reference_settles_which_configs_are_wrong(in_program):
    found = kinds(one_tile, blocks(64, 256), doubling(grid=(1,)), in_program, reference=user.doubled)
    assert found == ["wrong", None]


@either_way
def test_default_that_writes_outside_its_tensors_gives_way_to_the_next(in_program):
    configs = faults(user.OVERRUNS, user.HONEST, user.OFF_BY_ONE, user.HONEST)
    assert kinds(user.double, configs, doubling(), in_program) == ["wrong", None, "disputed", None]


@triton.jit
def with_total(x, out, total, n, BLOCK: tl.constexpr):
    i = tl.arange(0, 256)
    tl.store(out + i, tl.load(x + i, i < n) * 2, i < n)
    tl.store(total, tl.sum(tl.load(x + i, (i < n) & (i < BLOCK), other=0)))


@either_way
@pytest.mark.parametrize(("make", "listed"), [(torch.empty, []), (torch.zeros, ["total"])])
def test_output_that_the_reference_leaves_out_is_compared_between_configs(in_program, make, listed):
    arguments = lambda: doubling(grid=(1,), total=make(1))  # noqa: E731
    found = kinds(with_total, blocks(256, 64, 512), arguments, in_program, reference=user.doubled, reset_to_zero=listed)
    assert found == [None, "disputed", None]


def test_scratch_that_is_empty_and_listed_or_that_is_exempt_goes_unchecked():
    arguments = lambda: doubling(grid=(1,), total=torch.empty(1))  # noqa: E731
    listed = {"reference": user.doubled, "restore_value": ["total"]}
    assert kinds(with_total, blocks(256, 64), arguments, False, **listed) == [None, None]
    assert kinds(with_total, blocks(256, 64), arguments, exempt=["total"]) == [None, None]


@triton.jit
def sums(x, out, n, BLOCK: tl.constexpr, ROUNDS: tl.constexpr, LOSES: tl.constexpr = 0):
    row, total = tl.program_id(0), 0.0
    for start in tl.static_range(0, 4160, BLOCK):
        i = start + tl.arange(0, BLOCK)
        part = tl.sum(tl.load(x + row * n + i, i < n - LOSES, other=0).to(tl.float32))
        total += part.to(x.dtype.element_ty).to(tl.float32) if ROUNDS else part
    tl.store(out + row, total)


def summing(dtype, rows, rounds, seed=0):
    x = torch.rand(rows, 4160, generator=torch.Generator().manual_seed(seed)).to(dtype)
    return {"grid": (rows,), "x": x, "out": torch.ones(rows), "n": 4160, "ROUNDS": rounds}


@pytest.mark.parametrize(("dtype", "lost"), [(torch.bfloat16, 64), (torch.bfloat16, 4), (torch.float16, 8)])
def test_float32_sum_of_narrow_inputs_may_not_lose_terms(dtype, lost):
    configs = [*blocks(8192, 2048), triton.Config({"BLOCK": 4096, "LOSES": lost})]
    assert kinds(sums, configs, summing(dtype, 2, rounds=False)) == [None, None, "disputed"]


@pytest.mark.parametrize(("dtype", "found"), [(torch.bfloat16, "disputed"), (torch.float32, "wrong")])
def test_reference_in_a_narrow_dtype_hides_no_lost_terms(dtype, found):
    configs = [*blocks(8192, 4096), triton.Config({"BLOCK": 4096, "LOSES": 64})]
    arguments, reference = summing(torch.bfloat16, 1, rounds=False), lambda a: {"out": a["x"].sum(1, dtype=dtype)}
    assert kinds(sums, configs, arguments, False, reference=reference) == [None, None, found]


@either_way
@pytest.mark.parametrize(("rows", "seed"), [(1, 0), (1, 1), (1, 2), (3, 0)])
def test_float32_sum_may_round_its_parts_to_its_inputs_dtype(in_program, rows, seed):
    arguments = summing(torch.bfloat16, rows, rounds=True, seed=seed)
    assert kinds(sums, blocks(8192, 4096, 2048), arguments, in_program) == [None] * 3


def test_rounding_is_told_from_a_lost_term_on_constant_inputs_too():
    arguments = summing(torch.bfloat16, 1, rounds=True) | {"x": torch.full((1, 4160), 1.25, dtype=torch.bfloat16)}
    assert kinds(sums, blocks(8192, 2048), arguments) == [None, None]
    configs = [*blocks(8192), triton.Config({"BLOCK": 2048, "LOSES": 64})]
    assert kinds(sums, configs, arguments | {"ROUNDS": False}) == [None, "disputed"]


@triton.jit
def square(x, out, n, BLOCK: tl.constexpr):
    i = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    a = tl.load(x + i)
    if BLOCK == 32:  # As the matrix units read it.
        a = (a.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    tl.store(out + i, tl.dot(a, a) * (0.995 if BLOCK == 64 else 1.0))


def test_float32_product_may_use_tf32_and_no_worse():
    x = torch.rand(16, 16, generator=torch.Generator().manual_seed(0))
    assert kinds(square, blocks(16, 32, 64), {"x": x, "out": x + 1, "n": 16}) == [None, None, "disputed"]


@either_way
@pytest.mark.parametrize("held", [torch.zeros(300), torch.ones(300), 2 * torch.arange(1.0, 301)], ids=["0", "1", "2x"])
def test_what_is_written_beyond_a_base_pointers_view_is_compared(in_program, held):
    found = failures(one_tile, blocks(256, 512, 64), doubling(grid=(1,), out=held[:1]), in_program)
    assert found[:2] == [None, None]
    assert (found[2].kind, "out, beyond its view: element 64" in found[2].cause) == ("disputed", True)


def test_write_beyond_a_view_is_wrong_where_the_reference_and_the_default_stay_inside():
    arguments = doubling(out=torch.ones(300)[:200])
    assert kinds(user.double, faults(user.HONEST, user.OVERRUNS), arguments, reference=user.doubled) == [None, "wrong"]


@pytest.mark.parametrize(("order", "found"), [((0, 5), [None, "wrong"]), ((5, 0), [None, None])])
def test_config_may_leave_zeros_unwritten_only_if_the_default_does(order, found):
    arguments = doubling(x=torch.arange(200.0) * (torch.arange(200) < 128), out=torch.zeros(200))
    assert kinds(user.double, faults(*order), arguments) == found


@triton.jit
def stores_or_adds(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if BLOCK == 64:
        tl.atomic_add(out + i, tl.load(x + i, i < n), i < n)
    else:
        tl.store(out + i, tl.load(x + i, i < n), i < n)


@pytest.mark.parametrize(
    ("held", "sizes", "found"), [(7.0, (32, 64), "wrong"), (0.0, (32, 64), None), (7.0, (64, 32), None)]
)
def test_config_may_not_need_zeros_that_only_a_keys_first_launch_would_get(held, sizes, found):
    arguments = doubling(out=torch.full((200,), held))
    assert kinds(stores_or_adds, blocks(*sizes), arguments, reset_to_zero=["out"]) == [None, found]


@either_way
@pytest.mark.parametrize("reference", [None, user.doubled])
def test_every_pre_hook_is_followed_by_its_post_hook_with_the_same_dict(in_program, reference):
    pending, errors = [], []

    def post_hook(arguments, exception):
        assert pending.pop() is arguments
        arguments["out"].copy_(arguments["saved"])
        errors.append(type(exception))

    def pre_hook(arguments, reset_only=False):
        pending.append(arguments)
        arguments["saved"] = arguments["out"].clone()

    def fault(arguments):
        if arguments["BLOCK"] == 128:
            raise triton.OutOfResources(2, 1, "shared memory")
        return user.OFF_BY_ONE * (arguments["BLOCK"] == 256)

    hooks = {"pre_hook": pre_hook, "post_hook": post_hook, "reference": reference}
    found = kinds(
        triton.heuristics({"FAULT": fault})(user.double), blocks(32, 64, 128, 256), doubling(), in_program, **hooks
    )
    assert found == [None, None, "compile", "wrong" if reference else "disputed"]
    assert (pending, set(errors)) == ([], {type(None), triton.OutOfResources})


def test_groups_hold_no_copies_and_a_case_frees_its_own_at_once(monkeypatch):
    copies, copy = [], Guarded.copy

    def watched(self):
        arenas = copy(self)
        copies.extend(weakref.ref(arena.untyped_storage()) for arena in arenas)
        return arenas

    monkeypatch.setattr(Guarded, "copy", watched)
    subject = opened(one_tile, blocks(16, 32, 64, 128), doubling(grid=(1,)))
    for config in subject.candidates()[1:]:
        with pytest.raises(Exception, match="disputed"):
            subject.verify(config)
    gc.collect()
    assert {reference() for reference in copies} == {None}
    case = weakref.ref(subject._case)
    del subject
    assert case() is None
