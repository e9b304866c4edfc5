"""An op's parameters. Its public function, its `bind` and its `torch.ops` schema all follow from them."""

import inspect
import json
import linecache
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, get_args, get_origin

import torch
from torch import Tensor

from foretune.kernels.errors import DefinitionError
from foretune.kernels.expression import Value
from foretune.kernels.ops.geometry import Scalars, Tensors

Options = tuple[Any, ...]
Reference = Callable[..., Any]

_SCHEMA_TYPES: dict[Any, str] = {
    inspect.Parameter.empty: "float",
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    Sequence[int]: "SymInt[]",
    int | Sequence[int]: "int[1]",
}
_SCHEMA_TYPES |= {annotation | None: f"{kind}?" for annotation, kind in _SCHEMA_TYPES.items()}


class Call(NamedTuple):
    """A call's arguments, by their part in it."""

    tensors: Tensors
    """Those that aren't None."""
    scalars: Scalars = ()
    """Numbers that the kernel reads at run time."""
    options: Options = ()
    """Hashable arguments that shape the call, such as `dim`. See `Parameters.names_omissions` for the last."""
    out: Any = None
    """A tensor, or a tuple of them where the op returns one."""
    inplace: bool = False


class Parameters:
    """A signature, sorted into `tensors`, `scalars` and options, which are the rest but for `inplace`.

    By default the tensors are the parameters annotated `Tensor` or `Value`. `scalars` gives each the value that it is
    tuned with, which also stands in for None.
    """

    def __init__(
        self, signature: inspect.Signature, scalars: Mapping[str, float], tensors: Sequence[str] | None = None
    ) -> None:
        every = signature.parameters
        if tensors is None:
            tensors = [name for name, p in every.items() if p.annotation in (Tensor, Value, Tensor | None)]
        self.signature, self.tensors, self.scalars = signature, tuple(tensors), dict(scalars)
        self.options = tuple(name for name in every if name not in (*tensors, *scalars, "inplace"))
        self._in_a_call = (*tensors, *scalars, *self.options)
        self._positional = tuple(name for name, p in every.items() if p.kind != p.KEYWORD_ONLY)
        self._optional = tuple(name for name in (*tensors, *scalars) if every[name].default is None)
        self.names_omissions = self._optional not in ((), self.tensors[-1:] if len(tensors) == len(every) else ())
        """Whether a call's last option names the tensors and scalars that are None. A last tensor needs no naming."""

    def forwarding(self, name: str, target: Callable[..., Any]) -> Callable[..., Any]:
        """A function with these parameters and `out=`, which passes the fields of its `Call` to `target`."""
        out = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)
        every, optional = [*self.signature.parameters.values(), out], self._optional
        tensors = [f"*(() if {x} is None else ({x},))" if x in optional else x for x in self.tensors]
        scalars = [f"{usual!r} if {x} is None else {x}" if x in optional else x for x, usual in self.scalars.items()]
        options = [f"tuple({x}) if isinstance({x}, list) else {x}" for x in self.options]
        options += [" + ".join(f"({x!r},) * ({x} is None)" for x in optional)] * self.names_omissions
        fields = "".join(f"({''.join(f'{item}, ' for item in field)}), " for field in (tensors, scalars, options))
        bare = inspect.Signature([inspect.Parameter(p.name, p.kind) for p in every])
        # Written out, as a dataclass's methods are: binding `*args` would take longer than the rest of a small call.
        source = (
            f"def make(_target_):\n"
            f"    def {name}{bare}:\n"
            f"        return _target_({fields}out{', inplace' * ('inplace' in bare.parameters)})\n"
            f"    return {name}\n"
        )
        path, made = f"<foretune.{name}>", dict[str, Any]()
        linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
        exec(compile(source, path, "exec"), globals(), made)
        function: Callable[..., Any] = made["make"](target)
        function.__qualname__ = name
        defaults = {p.name: p.default for p in every if p.default is not p.empty}
        function.__defaults__ = tuple(defaults.pop(x) for x in self._positional if x in defaults)
        function.__kwdefaults__ = defaults
        return function

    def arguments(self, *fields: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments of the call whose tensors, scalars and options these are."""
        omitted = fields[-1] if self.names_omissions else ()
        passed = [name for name in self._in_a_call if name in self.scalars or name not in omitted]
        values = {**dict(zip(passed, fields, strict=False)), **dict.fromkeys(omitted)}
        return tuple([values.pop(name) for name in self._positional if name in values]), values

    def as_reference(self, function: Reference) -> Reference:
        """`function`, which has these parameters, as a function of a call's tensors, scalars and options."""
        if self._in_a_call == self._positional and not self.names_omissions:
            return function

        def reference(*fields: Any) -> Any:
            args, kwargs = self.arguments(*fields)
            return function(*args, **kwargs)

        return reference

    def schema(self) -> str:
        """The parameters and the results, as `torch.library` spells them."""
        returned = self.signature.return_annotation
        results = len(get_args(returned)) if get_origin(returned) is tuple else 1
        parameters = [self._in_schema(p) for p in self.signature.parameters.values() if p.name != "inplace"]
        return f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * results)})"

    def _in_schema(self, parameter: inspect.Parameter) -> str:
        name, annotation, default = parameter.name, parameter.annotation, parameter.default
        kind = "Tensor" if name in self.tensors else _SCHEMA_TYPES.get(annotation)
        if kind is None:
            raise DefinitionError(f'torch.ops has no type for "{parameter}"; use a number, str, dtype or Sequence[int]')
        if default in (None, ()):
            return f"{kind.rstrip('?')}? {name}=None"
        if default is parameter.empty:
            return f"{kind} {name}"
        return f"{kind} {name}={json.dumps(default) if isinstance(default, str | tuple) else default}"
