"""Inductor's private names, as they are in torch 2.11 to 2.14. No other module uses one.

Importing this imports Inductor, and raises an `ImportError` if it isn't as we know it.
"""

import contextvars
import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.device_interface import get_interface_for_device
from torch._inductor import config, ir, utils
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.choices import InductorChoices
from torch._inductor.codecache import BypassFxGraphCache, FxGraphHashDetails, PyCodeCache
from torch._inductor.codegen import cpp_template_kernel
from torch._inductor.codegen.common import KernelTemplate
from torch._inductor.fx_passes import pad_mm
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.coordinate_descent_tuner import CoordescTuner
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.select_algorithm import AlgorithmSelectorCache
from torch._inductor.virtualized import V

from foretune.kernels.spec import Knobs

_FLEX_CONFIGS = ("get_flex_attention_fwd_configs", "get_flex_attention_bwd_configs", "get_flex_decode_configs")
_HOOKED: list[tuple[Any, str, tuple[str, ...]]] = [
    (AlgorithmSelectorCache, "__call__", ("name", "choices", "input_nodes", "layout", "input_gen_fns")),
    (AlgorithmSelectorCache, "get_inputs", ("choices", "input_nodes", "layout", "input_gen_fns")),
    (AlgorithmSelectorCache, "pick_deterministic_choice", ("choices",)),
    (AsyncCompile, "triton", ("kernel_name", "source_code")),
    (CachingAutotuner, "_precompile_config", ("cfg",)),
    (CoordescTuner, "autotune_single_field", ("fn", "init_val")),
    (KernelTemplate, "_template_from_string", ("source",)),
    (cpp_template_kernel, "parse_expr_with_index_symbols", ("expr",)),
    (pad_mm, "should_pad", ()),
    *((InductorChoices, name, ()) for name in _FLEX_CONFIGS),
]
for _owner, _name, _leading in _HOOKED:
    _found = inspect.signature(getattr(_owner, _name)).parameters if hasattr(_owner, _name) else None
    if _found is None or tuple(name for name in _found if name != "self")[: len(_leading)] != _leading:
        raise ImportError(f"{_owner.__name__}.{_name} has changed")

_TIMERS = ("benchmark", "benchmark_cpu", "benchmark_gpu", "benchmark_gpu_with_cuda_graph")
# Each of these would have a kernel with one config time others.
_NO_FURTHER_SEARCH = {"coordinate_descent_tuning": False, "dynamic_scale_rblock": False, "combo_tuning_groups": None}

Launch = Callable[[], Any]


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any], is_on: Callable[[], bool]) -> None:
    """While `is_on()`, `wrapper` gets each call, after the function that it stands in for."""
    torchs = getattr(owner, name)

    @functools.wraps(torchs)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return wrapper(torchs, *args, **kwargs) if is_on() else torchs(*args, **kwargs)

    setattr(owner, name, hooked)


def hook_caches(tag: Callable[[], str | None]) -> None:
    """`tag()` becomes part of the key of each cached graph. While it is None, graphs are neither stored nor found."""

    def details(torchs: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        if (ours := tag()) is None:
            raise BypassFxGraphCache("Foretune is tuning")
        torchs(self, *args, **kwargs)
        self.foretune = ours

    _wrap(FxGraphHashDetails, "__init__", details, lambda: True)


def hook_choices(
    is_on: Callable[[], bool],
    select: Callable[["Selection"], int],
    compile_kernel: Callable[[str, str, Callable[[str], Any]], Any],
    before_timing: Callable[[str], None],
) -> None:
    """`select` says which of the choices to use. `compile_kernel(name, source, torchs)` gives a Triton kernel."""

    def choose(torchs: Any, cache: Any, name: str, choices: Any, *args: Any, **kwargs: Any) -> Any:
        for narrow in cache.preprocessing_fns:
            choices = narrow(choices)
        if len(choices) < 2 or config.deterministic:
            return torchs(cache, name, choices, *args, **kwargs)
        given = inspect.signature(torchs).bind(cache, name, choices, *args, **kwargs).arguments
        chosen = cache.pick_deterministic_choice(choices)
        if not given.get("is_collective"):  # One rank can't run that by itself.
            nodes, makers = given["input_nodes"], given.get("input_gen_fns")
            chosen = choices[select(Selection(name, choices, choices.index(chosen), nodes, given["layout"], makers))]
        node = torchs(cache, name, [chosen], *args, **kwargs)
        return (node, chosen) if given.get("return_choice") else node

    def triton(torchs: Any, self: Any, kernel_name: str, source_code: str, *args: Any, **kwargs: Any) -> Any:
        return compile_kernel(
            kernel_name, source_code, lambda source: torchs(self, kernel_name, source, *args, **kwargs)
        )

    def should_pad(torchs: Any, *args: Any, **kwargs: Any) -> Any:
        with config.patch(deterministic=True):
            return torchs(*args, **kwargs)

    def default_first(torchs: Any, *args: Any, **kwargs: Any) -> Any:
        """The first of `max-autotune`'s configs may not even fit the device."""
        with config.patch(max_autotune=False):
            untimed = list(torchs(*args, **kwargs))
        return untimed + [each for each in torchs(*args, **kwargs) if each not in untimed]

    def time(torchs: Any, *args: Any, **kwargs: Any) -> Any:
        before_timing(_what_is_timed())
        return torchs(*args, **kwargs)

    _wrap(AlgorithmSelectorCache, "__call__", choose, is_on)
    _wrap(AsyncCompile, "triton", triton, is_on)
    _parse_templates_once()
    _wrap(pad_mm, "should_pad", should_pad, is_on)
    # The split of a reduction along both axes, as in a norm's backward pass, is timed before there is a kernel.
    _wrap(CoordescTuner, "autotune_single_field", lambda torchs, fn, init_val, *limits, **named: init_val, is_on)
    for name in _FLEX_CONFIGS:
        _wrap(InductorChoices, name, default_first, is_on)
    for owner, name in [*((benchmarker, name) for name in _TIMERS), (utils, "_do_bench_using_profiling")]:
        if hasattr(owner, name):
            _wrap(owner, name, time, is_on)


def _parse_templates_once() -> None:
    """Inductor parses a C++ template and each index in it again for each layer, which is much of a served compile."""
    templates: Any = KernelTemplate
    templates._template_from_string = staticmethod(functools.cache(templates._template_from_string))
    parse = cpp_template_kernel.parse_expr_with_index_symbols
    once = functools.cache(parse)
    cpp_template_kernel.parse_expr_with_index_symbols = lambda expr: (once if type(expr) in (str, int) else parse)(expr)


def _what_is_timed() -> str:
    """The nearest kernel among the callers' variables, or else the function that times."""
    callers = [each.frame for each in inspect.stack(0) if each.filename != __file__]
    for value in (frame.f_locals.get(name) for frame in callers for name in ("self", "choice")):
        if isinstance(value, CachingAutotuner):
            return str(value.inductor_meta.get("kernel_name", value.fn.__name__))
        if isinstance(value, ir.ChoiceCaller):
            return str(value.name)
        if isinstance(name := getattr(value, "__dict__", {}).get("kernel_name"), str):
            return name
    return f"a kernel in {callers[0].f_code.co_name}"


class Operand(NamedTuple):
    """A tensor as the graph has it. A size that is a symbol has its example's value."""

    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    is_symbol: tuple[bool, ...]


class Selection:
    """A choice among templates and a vendor's kernels, for one node of the graph that is being lowered."""

    def __init__(self, name: str, choices: Sequence[Any], default: int, nodes: Any, layout: Any, makers: Any) -> None:
        self.name, self.default, self.device = name, default, layout.device
        self._choices, self._nodes, self._layout, self._makers = choices, nodes, layout, makers
        self._graph, self._node, self._fake_mode = V.graph, V.graph.current_node, V.fake_mode
        self._context = contextvars.copy_context()

    def operands(self) -> list[Operand]:
        """The result, and then the inputs. A weight in a vendor's own format is left out."""
        nodes = [x for x in self._nodes if not getattr(self._graph.constants.get(x.get_name()), "is_mkldnn", False)]
        found = []
        for node in (ir.Buffer(name="result", layout=self._layout), *nodes):
            symbols = tuple(bool(getattr(size, "free_symbols", None)) for size in node.get_size())
            numbers, rank = tuple(map(int, AlgorithmSelectorCache.key_of(node)[2:])), len(symbols)
            found.append(Operand(node.get_dtype(), numbers[:rank], numbers[rank : 2 * rank], symbols))
        return found

    def settings(self) -> list[Knobs]:
        """Each choice's kernel, and all that its template is given."""
        return [
            {"kernel": re.sub(r"_\d+$", "", choice.name), **dict(re.findall(r"(\w+)=([^,]*)", choice.description))}
            for choice in self._choices
        ]

    def computation(self) -> str:
        """The node's other arguments, such as a convolution's stride or an attention's mask function, with no names."""
        # Each rank has another device.
        return re.sub(r"(device\(type='\w+'), index=\d+", r"\1", _spelt(self._graph.module, self._node, {}))

    def model_ops(self) -> str:
        """The operation and the innermost module that the node came from."""
        meta = self._node.meta
        modules = [str(getattr(kind, "__name__", kind)) for _, kind in (meta.get("nn_module_stack") or {}).values()]
        op = str(meta.get("original_aten") or self._node.target).removesuffix(".default")
        return " in ".join([op, *(re.findall(r"\w+", name)[-1] for name in modules[-1:])])

    def made_up_arguments(self) -> dict[str, Any]:
        """What Inductor would time the choices on. Vendors' kernels take other views of the same inputs."""
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            given = self._choices, self._nodes, self._layout, self._makers
            made = self._as_while_lowering(AlgorithmSelectorCache.get_inputs, *given)
        (inputs, out), (vendors, _) = (made.get_benchmark_tensors(is_vendors).unpack() for is_vendors in (False, True))
        written = {
            node.get_name() for choice in self._choices for node in getattr(choice, "mutated_inputs", None) or ()
        }
        real = {self._nodes[place].get_name() for place in self._makers or ()}
        for name, tensor in zip(dict.fromkeys(node.get_name() for node in self._nodes), inputs, strict=True):
            if name in written:
                tensor.zero_()
            elif tensor.dtype in (torch.int8, torch.uint8) and name not in real:  # On zeros any product is right.
                tensor.random_(8, generator=torch.Generator(tensor.device))
        return {"inputs": list(inputs), "vendors_inputs": list(vendors), "out": out}

    def bind(self, index: int, inputs: Any, vendors_inputs: Any, out: Tensor) -> tuple[Launch, Launch]:
        """Compile a choice. The first function runs it, and the second also leaves its result in `out`."""
        choice = self._choices[index]
        tensors = vendors_inputs if AlgorithmSelectorCache._is_extern(choice) else inputs
        launch, own_out = self._as_while_lowering(_bound, choice, tensors, out)

        def launch_into_out() -> None:
            result = launch()
            result = result[0] if isinstance(result, list | tuple) else result
            result = result if isinstance(result, Tensor) else own_out
            if result.data_ptr() != out.data_ptr():
                out.copy_(result.reshape(out.shape))

        return launch, launch_into_out

    def _as_while_lowering(self, function: Callable[..., Any], *args: Any) -> Any:
        with V.set_graph_handler(self._graph), V.set_fake_mode(self._fake_mode):
            return self._context.copy().run(function, *args)

    def mark(self, index: int, word: str) -> None:
        """Put `word` in the source of a choice, if it is a Triton template."""
        choice = self._choices[index]
        make = getattr(choice, "make_kernel_render", None)

        def marked(*args: Any, **kwargs: Any) -> Any:
            kernel, render = make(*args, **kwargs)  # type: ignore[misc]
            kernel.defines = f"{kernel.gen_defines()}# {word}\n"
            return kernel, render

        if isinstance(choice, ir.TritonTemplateCallerBase):
            choice.make_kernel_render = marked  # type: ignore[attr-defined]


def _bound(choice: Any, tensors: Sequence[Tensor], out: Tensor) -> tuple[Launch, Tensor]:
    if hasattr(choice, "_preprocessor"):  # It packs the weight.
        tensors, out = choice._preprocessor(tuple(tensors), out)
    if hasattr(choice, "_compile_for_benchmarking"):  # A graph of its own, such as a product that is split along K.
        choice._compiled_module = module = choice._compiled_module or choice._compile_for_benchmarking()
        return lambda: module.call([*choice.sym_input_values, *tensors]), out
    run = choice.bmreq.make_run_fn(*tensors, out=out)
    if "stream" in getattr(run, "keywords", ()):
        return lambda: run(stream=_current_stream(out.device)), out
    return functools.partial(lambda alive: run(), tensors), out  # C++ gets only their addresses.


def _spelt(module: Any, value: Any, places: dict[Any, int]) -> str:
    if isinstance(value, torch.fx.Node):
        given = torch.fx.map_arg(
            (value.args, dict(sorted(value.kwargs.items()))), lambda x: _operand(module, x, places)
        )
        return f"{value.op if value.op in ('placeholder', 'output') else _plain_name(value.target)}{given}"
    places = {node: place for place, node in enumerate(value.graph.nodes)}
    return ";".join(_spelt(value, node, places) for node in places if node.op != "get_attr")


def _operand(module: Any, node: torch.fx.Node, places: dict[Any, int]) -> Any:
    held = functools.reduce(getattr, str(node.target).split("."), module) if node.op == "get_attr" else None
    return _spelt(module, held, {}) if isinstance(held, torch.fx.GraphModule) else f"%{places.get(node, '')}"


def _plain_name(target: Any) -> str:
    return str(getattr(target, "__name__", target))


def _current_stream(device: torch.device) -> int:
    return 0 if device.type == "cpu" else get_interface_for_device(device).get_raw_stream(device.index)


class TritonKernel:
    """A Triton kernel of Inductor's, loaded from `source` and not compiled."""

    def __init__(self, name: str, source: str) -> None:
        self.name, self._source = name, source
        # As another file, so that the winner of an earlier timing by Inductor isn't found.
        self._tuner = tuner = getattr(PyCodeCache.load(f"{source}\n# Untimed.\n"), name)
        self.family: str = "foreach" if "@triton_heuristics.foreach(" in source else tuner.heuristic_type.name.lower()
        self.size_hints: dict[str, int] = dict(tuner.size_hints or {})
        self.types: dict[str, str] = {n: t for n, t in tuner.triton_meta["signature"].items() if t != "constexpr"}
        self.updated: Sequence[str] = tuner.mutated_arg_names
        self.saves_binary = bool(tuner.inductor_meta.get("store_cubin"))
        self.configs: list[Knobs] = [
            {**each.kwargs, "num_warps": each.num_warps, "num_stages": each.num_stages} for each in tuner.configs
        ]
        if self.family == "foreach":  # Its default comes last.
            self.configs.reverse()
        where = tuner.device_props
        self.device = torch.device("cuda" if where.type == "hip" else where.type, where.index)
        self._launchers: dict[str, Any] = {}

    def named(self, args: Sequence[Any]) -> dict[str, Any]:
        """A launch's arguments by name. It also passes a None or a 1 that was compiled in, which has no `types`."""
        names = [parameter.name for parameter in self._tuner.fn.params if not parameter.is_constexpr]
        return dict(zip(names, args, strict=False))

    @property
    def would_be_timed(self) -> bool:
        meta = self._tuner.inductor_meta
        is_searched = meta.get("coordinate_descent_tuning") or meta.get("combo_tuning_groups")
        is_scaled = self.family == "reduction" and meta.get("dynamic_scale_rblock", True)
        has_rivals = len(self.configs) > 1 or (bool(is_searched or is_scaled) and self._may_be_widened)
        return has_rivals and not self._tuner.triton_interpret

    @property
    def _may_be_widened(self) -> bool:
        return self.family == "pointwise" or not (self.family in ("fixed", "foreach") or self._tuner.deterministic_mode)

    def values(self, knob: str) -> list[Any]:
        """Those of Inductor's own configs, and all that coordinate descent could reach from them."""
        descent, own = self._tuner.coordesc_tuner, {each[knob] for each in self.configs if knob in each}
        if self._may_be_widened and knob in descent.tunable_fields:
            own |= set(descent.get_neighbour_values(knob, min(own), 2 if "stages" in knob.lower() else 20))
        return sorted(own)

    def allows(self, knobs: Knobs) -> bool:
        # A smaller block would write past the end of the scan's workspace.
        if self.family == "split_scan" and knobs["R0_BLOCK"] < self._tuner.inductor_meta["min_split_scan_rblock"]:
            return False
        return bool(self._tuner.coordesc_tuner.is_valid_config(_config(knobs)))

    def pinned_source(self, knobs: Knobs) -> str:
        """Source that has only this config. It compiles in any process, and torch's caches go by it."""
        lines = [
            f"configs = [triton.Config({_config(knobs).kwargs}, {knobs['num_warps']}, {knobs['num_stages']})]",
            f"inductor_meta.update({_NO_FURTHER_SEARCH})",
            "save_cache_hook = None",
        ]
        return self._source + "".join(f"\n{self.name}.{line}" for line in lines) + "\n"

    def pinned(self, knobs: Knobs) -> Any:
        """The kernel as a graph launches it, with only this config."""
        return getattr(PyCodeCache.load(self.pinned_source(knobs)), self.name)

    def bind(self, knobs: Knobs, args: Sequence[Any]) -> Launch:
        if repr(knobs) not in self._launchers:
            self._launchers[repr(knobs)] = self._tuner._precompile_config(_config(knobs)).make_launcher()
        launcher = self._launchers[repr(knobs)]
        return lambda: launcher(*args, stream=_current_stream(self.device))

    def grid(self, args: Sequence[Any], settings: Knobs) -> tuple[int, ...]:
        """That of a launch with the config whose knobs are among `settings`."""
        for each in self._tuner.configs:
            if all(settings.get(name, value) == value for name, value in each.kwargs.items()):
                return tuple(self._tuner._interpret_args_grid(tuple(args), each)[1])
        raise LookupError("the graph has no grid for this config")


def _config(knobs: Knobs) -> Any:
    import triton

    kwargs = {name: value for name, value in knobs.items() if name not in ("num_warps", "num_stages")}
    return triton.Config(kwargs, knobs["num_warps"], knobs["num_stages"])
