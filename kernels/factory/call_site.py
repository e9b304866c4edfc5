"""`CallSite`: the path that every call takes.

In this order, a call goes
1. into the graph, while `torch.compile` traces it: as torch's ops, or as one of ours where that wins;
2. to the observers, such as the profiler, if any is on, and from there on to the next step;
3. to torch, if our kernels don't cover its arguments;
4. if it needs a gradient, to an autograd node of ours, or to torch where that node wouldn't pay;
5. to torch, if the plan says that torch is faster;
6. to the plan's kernel.

The last plan is tried first, then those for the same shapes. One guard confirms each, so a call repeats no lookup.
"""

import functools
import weakref
from collections import OrderedDict
from typing import Any

import torch
from torch import is_grad_enabled, strided
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.lookup import Choice, choose
from foretune.kernels.configs.workload import BackwardPass
from foretune.kernels.errors import UsageError
from foretune.kernels.expression import Value
from foretune.kernels.factory import autograd, collector, graphs, reasons
from foretune.kernels.factory.plan import CallForm, Chooser, FormKey, Plan, make_form, make_plan
from foretune.kernels.modes import chosen_mode, current_mode
from foretune.kernels.observe import hook
from foretune.kernels.ops import Call, Op, Options, Scalars
from foretune.kernels.ops.base import NodeAdjustments
from foretune.kernels.ops.geometry import Tensors
from foretune.kernels.torch_internals import PLAIN_TYPES, dispatch_modes, forward_mode, is_strided

# Far more than a model has, and a bound on memory where every call has a new size. The oldest shape goes first.
_MAX_SHAPES, _MAX_PLANS_PER_SHAPE, _MAX_FORMS = 8192, 32, 32
_NUMBERS = (float, int)

_get_mode = chosen_mode.get
_plan_holders: weakref.WeakSet[Any] = weakref.WeakSet()


class CallSite:
    """Runs calls of one op, with configs from `chooser`, or else from the files as the mode says."""

    def __init__(self, op: Op, chooser: Chooser | None = None) -> None:
        self.op = op
        self._chooser = chooser or self._look_up
        self._accepts = op.accepts
        self._may_stay_in_graphs = chooser is None and op.graph_name is not None
        self._alike: dict[Op, CallSite] = {}
        self.forget_plans()
        register_plan_holder(self)

    def forget_plans(self) -> None:
        self._plans: OrderedDict[object, Plan] = OrderedDict()
        self._forms: tuple[CallForm, ...] = ()
        self._recent: Plan | None = None

    def call(
        self,
        tensors: Tensors,
        scalars: Scalars = (),
        options: Options = (),
        out: Any = None,
        inplace: bool = False,
        is_reported: bool = False,
    ) -> Any:
        """Do the call. All but the last argument are the fields of a `Call`."""
        if is_dynamo_compiling():
            if self._may_stay_in_graphs and out is None and not inplace and graphs.keeps(self.op, tensors, options):
                return graphs.node(self.op, tensors, options)
            return self.in_torch(tensors, scalars, options, out, inplace)
        if hook.active and not (is_reported or hook.thread.is_unseen):
            return self._report(tensors, scalars, options, out, inplace)
        if forward_mode._current_level >= 0 or dispatch_modes() or (scalars and not self._takes(scalars)):
            return self.in_torch(tensors, scalars, options, out, inplace)
        for x in tensors:
            # `is_strided`, without the cost of a call. No guard may be given any other tensor.
            if type(x) not in PLAIN_TYPES or x.layout is not strided or x.is_nested:
                return self.in_torch(tensors, scalars, options, out, inplace)
        key, plan = (len(tensors), _get_mode(), options), self._recent
        if plan is None or plan.form.key != key or not plan.fits(*tensors):
            plan = self._plan_for(tensors, key)
        if plan is None or plan.launch is None or (plan.form.has_gradients and is_grad_enabled()):
            if plan is None or out is not None or inplace:
                return self.in_torch(tensors, scalars, options, out, inplace)
            if plan.launch is None or not autograd.takes(plan, tensors):
                return self.by_torch(tensors, scalars, options)
            run = self._run_alike if plan.choice.source == "explicit" else run_shared
            return autograd.call(plan, run, self.adjustments(tensors, options), tensors, scalars)
        if out is None and not inplace:
            out = plan.allocate()
            plan.launch(out, tensors, scalars)
            return out
        target = _target(tensors, out, inplace)
        if plan.writes_to(target, tensors) and not (is_grad_enabled() and _requires_grad(target)):
            plan.launch(target, tensors, scalars)
            increment_version(target)
            return target
        inputs = self.op.inputs_for(out, tensors)
        return _deliver(self.call(inputs, scalars, options, is_reported=True), target)

    def in_torch(self, tensors: Tensors, scalars: Scalars, options: Options, out: Any, inplace: bool) -> Any:
        """Torch's result, or its error. Inside another op's definition, the result as an expression."""
        for x in (*tensors, *scalars):
            if type(x) is Value:
                return self.op.express(Call(tensors, scalars, options, out, inplace))
        if inplace:
            _target(tensors, out, inplace)
            return self.op.reference(*tensors, *scalars, inplace=True)
        if out is None:
            return self.by_torch(tensors, scalars, options)
        return _deliver(self.op.reference(*self.op.inputs_for(out, tensors), *scalars, *options), out)

    def by_torch(self, tensors: Tensors, scalars: Scalars, options: Options) -> Any:
        """Torch's result in a new tensor."""
        return self.op.reference(*tensors, *scalars, *options)

    def adjustments(self, tensors: Tensors, options: Options) -> NodeAdjustments:
        """What our node must do to pass for the graph that `by_torch` would make."""
        assert self.op.backward is not None
        return self.op.backward.adjustments(self.op, tensors, options)

    def _report(self, tensors: Tensors, scalars: Scalars, options: Options, out: Any, inplace: bool) -> Any:
        """Do the call in sight of the observers."""
        run = functools.partial(self.call, tensors, scalars, options, out, inplace, True)
        if not reasons.is_real(tensors, scalars):
            return run()
        started, plan = hook.start(), None
        if forward_mode._current_level >= 0 or dispatch_modes():
            why = reasons.INTERCEPTED
        elif scalars and not self._takes(scalars):
            why = "arguments not covered"
        elif all(map(is_strided, tensors)):
            plan = self._plan_for(tensors, (len(tensors), _get_mode(), options))
            why = reasons.why_no_launch(plan) if plan else reasons.why_no_plan(self.op, tensors)
        else:
            why = "tensor type not covered"
        if plan is None:
            return hook.report(None, "torch", tensors, started, run, self.op.name, why=why)
        backward: BackwardPass | None = None
        if plan.form.has_gradients and is_grad_enabled():
            is_fresh = out is None and not inplace
            backward = autograd.backward_pass(plan, tensors) if is_fresh else "torch"
            if not (why or (is_fresh and autograd.takes(plan, tensors))):
                why = "needs a gradient"
        problem = None if plan.choice.source == "explicit" else plan.problem
        source = "torch" if why else plan.choice.source
        then = functools.partial(autograd.note_backward, backward) if why and isinstance(backward, tuple) else None
        return hook.report(problem, source, tensors, started, run, self.op.name, then, why=why, backward=backward)

    def _run_alike(self, op: Op, tensors: Tensors, scalars: Scalars, options: Options, out: Any = None) -> Any:
        """Do a call for this site's backward pass, with its config if that can run `op`."""
        if op.family != self.op.family:
            return run_shared(op, tensors, scalars, options, out)
        site = self._alike.get(op) or self._alike.setdefault(op, CallSite(op, self._chooser))
        return site.call(tensors, scalars, options, out)

    def _plan_for(self, tensors: Tensors, key: FormKey) -> Plan | None:
        shapes: Any = tensors[0].shape if len(tensors) == 1 else (tensors[0].shape, tensors[1].shape)
        plan = newest = self._plans.get(shapes)
        while plan is not None and not (plan.form.key == key and plan.fits(*tensors)):
            plan = plan.older
        if plan is None:
            form = self._form_for(tensors, key)
            if form is None or (plan := make_plan(form, tensors, self._chooser)) is None:
                return None
            if newest is not None and newest.depth + 1 < _MAX_PLANS_PER_SHAPE:
                plan.older, plan.depth = newest, newest.depth + 1
            collector.hide((plan, form), plan.fits, plan.launch, plan.allocate, form.fits, form.key)
            plans = self._plans
            # As plain tuples, which the cycle collector stops tracking.
            plans[tuple(shapes if len(tensors) == 1 else map(tuple, shapes))] = plan
            if len(plans) > _MAX_SHAPES:
                plans.popitem(last=False)
        self._recent = plan
        return plan

    def _form_for(self, tensors: Tensors, key: FormKey) -> CallForm | None:
        for form in self._forms:
            if form.key == key and form.fits(*tensors):
                return form
        if new := make_form(self.op, tensors, key):
            self._forms = new, *self._forms[: _MAX_FORMS - 1]
        return new

    def _takes(self, scalars: tuple[Any, ...]) -> bool:
        for scalar in scalars:
            if not isinstance(scalar, _NUMBERS):
                return False
        return self._accepts is None or bool(self._accepts(*scalars))

    def _look_up(self, op: Op, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> Choice:
        # The first plan after `forget_plans` must see the files as they are now. Later ones may lag.
        return choose(op, dtype, shape, model, current_mode(), bool(self._plans))


@functools.cache
def site_of(op: Op) -> CallSite:
    """The site that the op's ordinary calls share."""
    return CallSite(op)


def run_shared(op: Op, tensors: Tensors, scalars: Scalars, options: Options, out: Any = None) -> Any:
    """Do an ordinary call of `op`."""
    return site_of(op).call(tensors, scalars, options, out)


def register_plan_holder(holder: Any) -> None:
    """Have `forget_plans` call the holder's method of that name, for as long as it lives."""
    _plan_holders.add(holder)


def forget_plans() -> None:
    """Make every later call decide afresh, for when files or settings have changed in this process."""
    for holder in list(_plan_holders):
        holder.forget_plans()


def _target(tensors: Tensors, out: Any, inplace: bool) -> Any:
    if inplace and out is not None:
        raise UsageError("give inplace=True or out=, not both")
    return tensors[0] if out is None else out


def _requires_grad(out: Any) -> bool:
    return any(x.requires_grad for x in out) if type(out) is tuple else out.requires_grad


def _deliver(result: Any, out: Any) -> Any:
    if isinstance(result, tuple):
        if not isinstance(out, tuple | list) or len(out) != len(result):
            raise UsageError(f"out= must be a tuple of {len(result)} tensors, one for each result")
        return tuple(map(_deliver, result, out))
    # A copy that has all of torch's rules for `out=`: resizing, casting, overlap and autograd.
    return torch.mul(result, True, out=out)
