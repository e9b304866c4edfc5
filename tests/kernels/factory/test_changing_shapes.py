"""What a new shape costs, in plans, Python calls and objects for the cycle collector."""

import gc
import itertools
import math
import sys
import weakref

import pytest
import torch

from foretune.kernels import backends
from foretune.kernels.configs import in_force
from foretune.kernels.factory import call_site, forget_plans, site_of
from foretune.kernels.ops import all_ops, get_op
from foretune.kernels.ops.broadcasting import View, arrange_views, broadcast_shape

# The first op of each kind.
OPS = list({type(op): op for op in reversed(all_ops())}.values())
every_kind = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)


@pytest.fixture(autouse=True)
def _ours_on_any_processor(monkeypatch):
    for template in backends.backend_named("cpu").templates.values():
        monkeypatch.setitem(vars(template), "trusts_default", lambda *problem: True)


def arguments(op, size):
    example = op.example((*[40] * (len(op.axes) - 1), size))
    dtypes = op.input_dtypes(torch.float32, len(example.shapes))
    tensors = tuple([torch.zeros(shape, dtype=dtype) for shape, dtype in zip(example.shapes, dtypes, strict=True)])
    return tensors, example.scalars, example.options


def call(op, size):
    site_of(op).call(*arguments(op, size))


@pytest.fixture
def planned(monkeypatch):
    """The problems that were planned."""
    problems, make_plan = [], call_site.make_plan

    def noting(*arguments):
        plan = make_plan(*arguments)
        assert plan.launch
        problems.append(plan.problem)
        return plan

    monkeypatch.setattr(call_site, "make_plan", noting)
    return problems


@every_kind
def test_full_site_drops_only_its_oldest_plan(op, planned, monkeypatch):
    monkeypatch.setattr(call_site, "_MAX_SHAPES", 40)
    for size in [*range(1, 42), *range(2, 42)]:
        call(op, size)
    assert len(planned) == 41
    call(op, 1)
    assert len(planned) == 42


def test_six_thousand_shapes_are_each_planned_once(planned):
    for size in [*range(1, 6001)] * 2:
        call(get_op("relu"), size)
    assert len(planned) == 6000


@every_kind
def test_a_plan_gives_the_cycle_collector_next_to_nothing_to_walk(op):
    def tracked_after(sizes):
        for size in sizes:
            call(op, size)
        # What survives both young generations is what brings on a full collection.
        gc.collect(0)
        gc.collect(1)
        return len(gc.get_objects())

    gc.disable()
    try:
        # Code, and whatever else is shared between plans, is made in the first round.
        tracked_after(range(220, 270))
        forget_plans()
        before = tracked_after([219])
        added = tracked_after(range(220, 270)) - before
    finally:
        gc.enable()
    assert added < 50 * 0.5


def test_dropped_plan_is_freed_without_the_collector(monkeypatch):
    monkeypatch.setattr(call_site, "_MAX_SHAPES", 1)
    call(op := get_op("linear"), 64)
    parts = [weakref.ref(getattr(site_of(op)._recent, name)) for name in ("launch", "allocate")]
    call(op, 65)
    assert [part() for part in parts] == [None] * 2


@every_kind
def test_late_shape_takes_no_more_python_calls_than_an_early_one(op, monkeypatch):
    def calls_for(sizes):
        counts = []
        for size in sizes:
            events, site, given = [], site_of(op), arguments(op, size)
            sys.setprofile(lambda frame, event, argument, events=events: events.append(event))
            try:
                site.call(*given)
            finally:
                sys.setprofile(None)
            counts.append(events.count("call"))
        # The fewest, since a call now and then compiles.
        return min(counts)

    # Otherwise the clock decides how often the files are looked at, and on a busy machine that is at every call.
    monkeypatch.setattr(in_force, "_LAG_S", math.inf)
    monkeypatch.setattr(in_force, "_FREE_CHECKS", 0)
    monkeypatch.setattr(call_site, "_MAX_SHAPES", 30)
    early = calls_for(range(600, 610))
    for size in range(610, 660):
        call(op, size)
    assert calls_for(range(660, 670)) <= min(early, 90)


def test_first_plan_after_forgetting_looks_at_the_files_and_later_ones_need_not(monkeypatch):
    lags, choose = [], call_site.choose
    monkeypatch.setattr(call_site, "choose", lambda *a: lags.append(a[-1]) or choose(*a))
    for size in (1, 2, 3):
        call(get_op("relu"), size)
    assert lags == [False, True, True]


def _layouts():
    """Row-major tensors, some with an odd stride along an axis of length 1."""
    for shape in itertools.chain(*[itertools.product((1, 2, 6), repeat=rank) for rank in range(5)]):
        yield (x := torch.zeros(shape))
        yield x.as_strided(shape, [7 if size == 1 else step for size, step in zip(shape, x.stride(), strict=True)])


def test_shortcuts_for_row_major_tensors_arrange_them_as_the_full_search_does():
    def searched(op, *views):
        return arrange_views(views, op.stored_shape(broadcast_shape([view.shape for view in views])))

    for x in _layouts():
        bias = torch.zeros(x.shape[-1:])
        for name, tensors in [("relu", (x,)), ("silu_backward", (x, x)), ("bias_add", (x, bias))]:
            views = [View(index, 0, tuple(t.shape), t.stride()) for index, t in enumerate(tensors)]
            assert get_op(name).arrange(tensors, ()) == searched(get_op(name), *views)
        if x.dim() and x.shape[-1] > 2:
            op, half = get_op("silu_and_mul"), (*x.shape[:-1], x.shape[-1] // 2)
            assert op.arrange((x,), ()) == searched(op, *[View(0, at, half, x.stride()) for at in (0, half[-1])])
        for dim, keepdim in itertools.product(range(-x.dim() - 1, x.dim() + 1), (False, True)):
            assert get_op("sum").arrange((x,), (dim, keepdim)) == get_op("sum").arrange((x,), ((dim,), keepdim))


def test_new_shape_repeats_no_check_that_holds_at_every_size(monkeypatch):
    forms, make_form = [], call_site.make_form
    monkeypatch.setattr(call_site, "make_form", lambda *call: forms.append(call[1][0]) or make_form(*call))
    kinds = [torch.ones, lambda n: torch.ones(n).half(), lambda n: torch.ones(n, 2), lambda n: torch.ones(2 * n)[::2]]
    for size, make in itertools.product((3, 0, 4, 5), kinds):
        assert torch.equal(site_of(get_op("relu")).call((x := make(size).sub_(2),)), x.relu())
    assert [(x.dtype, x.shape) for x in forms] == [(torch.float32, (3,)), (torch.half, (3,)), (torch.float32, (3, 2))]


def test_layouts_of_one_shape_are_each_planned_once_and_only_so_many_are_kept(planned, monkeypatch):
    monkeypatch.setattr(call_site, "_MAX_PLANS_PER_SHAPE", 3)
    site, layouts = site_of(get_op("relu")), [torch.randn(2, width)[:, :4] for width in range(4, 14)]
    for x in [*layouts[:3], *layouts[:3]]:
        assert torch.equal(site.call((x,)), x.relu())
    assert len(planned) == 3
    for x in layouts:
        site.call((x,))
    assert max(plan.depth for plan in site._plans.values()) < 3
