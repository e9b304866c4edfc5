"""Under `torch.compile`, with no graph break. These functions add their knob, so a result shows which one ran."""

import dataclasses

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

import foretune
from foretune.kernels import backends
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.size_range import read_range
from foretune.kernels.factory import forget_plans
from foretune.kernels.ops import registry
from support.functions import takes
from support.tuning import saved

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=8):
        yield


@pytest.fixture
def define(config_dir):
    """Defines the function, with an entry for each span that is given a knob."""

    def define(spans, **options):
        @foretune.tunable(space={"by": [0, 1, 2]}, key=["x", "scale"], **options)
        def shift(x, scale=0.5, *, by=0):
            return x * scale + by

        spec, model = registry.find("shift"), backends.require_backend(CPU).identify(CPU)
        entries = []
        for text, by in spans.items():
            span = read_range(text)
            facts, sizes, _ = spec.key.describe({"x": torch.ones(span.highs), "scale": 0.5})
            problem = spec.key.kind_of(facts).with_sizes(sizes)
            entries.append(Entry(problem, {"by": by}, kernel_hash=spec.fingerprint(problem, model), checked=span))
        save_entries(config_dir, model, entries)
        forget_plans()
        return shift

    return define


def compiled(function, **options):
    """The knob that a call gets at a shape, and the graphs so far."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    step = torch.compile(lambda x, **given: function(x, **given), fullgraph=True, backend=backend, **options)
    return lambda *shape, **given: int(step(torch.zeros(shape), **given).max()), graphs


def test_a_dynamic_graph_is_compiled_again_only_where_the_config_changes(define):
    shift = define({"4..20": 1, "21..40": 1, "100": 2})
    knob, graphs = compiled(shift, dynamic=True)
    sizes = [10, 4, 40, 41, 99, 100, 101, 5000, 3, 30]
    assert [knob(size) for size in sizes] == [1, 1, 1, 0, 0, 2, 0, 0, 0, 1]
    assert len(graphs) == 5
    assert (knob(10, scale=0.25), knob(10, by=2)) == (0, 2)


def test_a_dynamic_graph_stays_within_the_span_and_the_rule(define):
    shift = define({"2..8x2..4": 1, "2..4x2..8": 1}, valid=lambda meta: meta["x"][0] % 2 == 0)
    knob, _ = compiled(shift, dynamic=True)
    assert [knob(*shape) for shape in [(4, 3), (8, 4), (4, 8), (8, 7), (3, 4)]] == [1, 1, 1, 0, 0]


def test_a_knob_may_be_a_function_and_is_never_a_symbol(tuning):
    def slow(x, count):
        takes(2)
        return x + 0 * count

    def quick(x, count):
        assert torch.fx.experimental.symbolic_shapes.has_static_value(count)
        return x + torch.compiler.is_compiling()

    @foretune.tunable(space={"way": [slow, quick], "count": [7]}, key=["x"])
    def either(x, way=slow, count=7):
        if not torch.compiler.is_compiling():
            takes(1)
        return way(x, count)

    with tuning():
        either(torch.zeros(5))
    assert compiled(either, dynamic=True)[0](5) == 1


def test_an_object_in_the_key_gets_the_default(tuning, config_dir):
    @foretune.tunable(space={"by": [0, 1]}, key=["options"])
    def shift(x, options, by=0):
        return x + by

    with tuning():
        assert compiled(shift)[0](2, options=dataclasses.make_dataclass("Options", ["size"], frozen=True)(1)) == 0
    assert saved(config_dir) == []


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_function_may_call_flex_attention(tuning, config_dir):
    @foretune.tunable(space={"flex": [False, True]})
    def attend(x, flex=False):
        takes(2 - flex)
        return (flex_attention if flex else torch.nn.functional.scaled_dot_product_attention)(x, x, x)

    with tuning():
        attend(torch.randn(1, 1, 8, 16))
    assert [entry.config for entry in saved(config_dir)] == [{"flex": True}], tuning.said


def test_a_graph_follows_the_mode(define):
    knob, _ = compiled(shift := define({"1..20": 1}))
    assert knob(10) == 1
    with foretune.mode("default"):
        assert knob(10) == 0
    with foretune.mode("strict"):
        assert knob(10) == 1
        with pytest.raises(foretune.NotTunedError, match="x=30"):
            torch.compile(shift, backend="eager")(torch.zeros(30))


@pytest.mark.parametrize(("most", "by"), [(20, 1), (21, 0)])
def test_an_export_gets_a_config_only_if_it_holds_for_every_size(define, most, by):
    shift = define({"1..20": 1})
    module = type("Shift", (torch.nn.Module,), {"forward": lambda self, x: shift(x)})()
    program = torch.export.export(
        module, (torch.zeros(5),), dynamic_shapes=({0: torch.export.Dim("n", min=2, max=most)},)
    )
    assert program.module()(torch.zeros(most)).max() == by


def test_an_argument_that_the_graph_makes_fails_the_problem_and_not_the_program(tuning, config_dir):
    @foretune.tunable(space={"way": [0, 1]})
    def apply(x, function, way=0):
        return function(x)

    with tuning():
        assert compiled(lambda x: apply(x, lambda y: y + x + 3))[0](2) == 3
    assert (saved(config_dir), "exists only while that is traced" in tuning.said) == ([], True), tuning.said


def test_inside_a_compiled_function_it_is_tuned_on_the_real_arguments(tuning, config_dir):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        @foretune.tunable(space={"way": [0, 1, 2]}, key=["x"])
        def forward(self, x, extra, count, way=0):
            if not torch.compiler.is_compiling():
                takes(3 - way)
            # The last way is wrong only for values that random ones would never reach.
            return (x.clamp(max=500) if way == 2 else x) * self.weight + extra["bias"] * count

    block, graphs = Block(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    step = torch.compile(lambda x: block(x * 1000, {"bias": x}, len(x)).sum(), fullgraph=True, backend=backend)
    with tuning():
        for size in (4, 4, 5, 6):
            assert step(torch.ones(size, requires_grad=True)) == size * (1000 + size)
    tuned = [(entry.problem.shape, entry.problem.settings["backward"], entry.config) for entry in saved(config_dir)]
    assert tuned == [((size,), "self+x+extra", {"way": 1}) for size in (4, 5, 6)], tuning.said
    assert len(graphs) == 3
