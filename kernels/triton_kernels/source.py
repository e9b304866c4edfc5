"""A kernel's decorators, and the hash of its source.

Triton's own cache key won't do: it holds the line number, differs between releases, and is absent in the interpreter.
"""

import ast
import contextlib
import functools
import hashlib
import inspect
import linecache
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from foretune.kernels.spec import Arguments
from foretune.kernels.triton_kernels.spelling import plain_value, spell

_MISSING = object()
_CACHED: Any = type(functools.cache(len))


def layers_of(kernel: Any) -> list[Any]:
    """A kernel's decorators, from the outermost to what `triton.jit` returned."""
    return [kernel] if inspect.isfunction(kernel.fn) else [kernel, *layers_of(kernel.fn)]


def with_heuristics(layers: Iterable[Any], positional: Arguments, kwargs: Arguments) -> dict[str, Any]:
    """`kwargs`, after these `triton.heuristics` have added their values."""
    result = dict(kwargs)
    for layer in layers:
        for name, heuristic in layer.values.items():
            result[name] = heuristic({**positional, **result})
    return result


def module_of(function: Any) -> str:
    """The name that a function's module has when it is imported, even while it runs as a script."""
    if function.__module__ not in ("__main__", "__mp_main__"):
        return str(function.__module__)
    return getattr(function.__globals__.get("__spec__"), "name", None) or Path(function.__code__.co_filename).stem


def source_hash(kernel: Any, knob_values: Iterable[Any] = ()) -> str:
    """A digest of a jit function, the jit functions that it calls or gets as knobs, and the constants they read.

    Position, comments, docstrings and formatting don't count.
    """
    seen: set[int] = set()
    parts = [part for value in (kernel, *filter(_is_code, knob_values)) for part in _parts(value, seen)]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:12]


def host_hash(key: Iterable[str], functions: Iterable[Any]) -> str:
    """A digest of a kernel's key, and of the Python functions that decide how it is launched."""
    parts = [*key, *(text for function in functions for text in _host_code(function))]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:6]


def python_hash(function: Any, knob_values: Iterable[Any] = ()) -> str:
    """A digest of a plain function, and of the kernels, `CONSTANTS` and functions of its own project that it names."""
    root, parts, seen = inspect.unwrap(function), list[str](), set[int]()

    def home(function: Any) -> set[object]:
        return {module_of(function).partition(".")[0], Path(function.__code__.co_filename).parent}

    def add(value: Any, is_constant: bool = False) -> None:
        if is_constant and type(value) in (int, float, bool, str):
            parts.append(spell(value))
        elif id(value) not in seen:
            seen.add(id(value))
            if any(kind.__module__.startswith("triton.") for kind in type(value).__mro__) and hasattr(value, "fn"):
                parts.append(source_hash(layers_of(value)[-1]))
            elif isinstance(value, type):  # Such as an `autograd.Function`.
                for member in vars(value).values():
                    add(member)
            elif isinstance(value, staticmethod | classmethod | _CACHED | functools.partial):
                add(value.func if isinstance(value, functools.partial) else value.__wrapped__)
            elif is_constant and isinstance(value, tuple | list | dict):  # A list or a dict may be a cache.
                for item in list(value.values() if isinstance(value, dict) else value):
                    add(item, isinstance(value, tuple))
            elif (
                inspect.isfunction(value)
                and inspect.isfunction(own := inspect.unwrap(value))
                and home(own) & home(root)
            ):
                # Only a function that was typed at a prompt has no source.
                parts.extend(_host_code(own) or [own.__code__.co_code.hex()])
                for name, each in _named_by(own):
                    add(each, name.isupper())
                for each in (*(own.__defaults__ or ()), *(own.__kwdefaults__ or {}).values()):
                    add(each, True)

    for each in (function, *knob_values):
        add(each)
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:12]


def _named_by(function: Any) -> Iterator[tuple[str, Any]]:
    """The outer variables that a function uses, and what it may use of those that are modules and of its own class."""
    codes, scope = [function.__code__], dict(function.__globals__)
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    names = sorted({name for code in codes for name in (*code.co_names, *code.co_freevars)})
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            scope[name] = cell.cell_contents
    modules = (vars(scope[name]) for name in names if inspect.ismodule(scope.get(name)))
    owner = scope.get(function.__qualname__.partition(".")[0])
    classes = map(vars, owner.__mro__ if isinstance(owner, type) else ())
    return ((name, place[name]) for place in (scope, *modules, *classes) for name in names if name in place)


def _host_code(function: Any) -> list[str]:
    """By its syntax, as bytecode differs between Pythons. Lambdas on one line count as one."""
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return _functions_in("".join(linecache.getlines(code.co_filename))).get(code.co_firstlineno, []) if code else []


@functools.lru_cache(maxsize=16)
def _functions_in(source: str) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    with contextlib.suppress(SyntaxError):  # The file is being edited.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Lambda):
                found.setdefault(node.lineno, []).append(_canonical(node.body))
            elif isinstance(node, ast.FunctionDef):
                body = node.body[ast.get_docstring(node) is not None :]
                first_line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                found.setdefault(first_line, []).append(_canonical(body))
    return found


def _is_code(value: Any) -> bool:
    """Whether `value` is a jit function, compiled or interpreted, or an aggregate of them."""
    if isinstance(value, type):
        return bool(getattr(value, "__triton_aggregate__", False))
    kinds = (kind.__module__ for kind in type(value).__mro__)
    return any(kind.startswith("triton.") for kind in kinds) and inspect.isfunction(getattr(value, "fn", None))


def _parts(value: Any, seen: set[int]) -> Iterator[str]:
    value = plain_value(value)
    if isinstance(value, tuple):
        for item in value:
            yield from _parts(item, seen)
    elif not _is_code(value):
        if value is not _MISSING and not (inspect.ismodule(value) or callable(value)):
            yield spell(value)
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, type):
            yield from _parts(tuple(filter(_is_code, getattr(value, "hash_attrs", ()))), seen)
        # Triton's library changes with the compiler's version, which an entry records too.
        elif is_users_function(value):
            yield from _function_parts(value, seen)


def is_users_function(value: Any) -> bool:
    """Whether `value` is a jit function from outside Triton's library."""
    return not isinstance(value, type) and _is_code(value) and not (value.fn.__module__ or "").startswith("triton.")


def _function_parts(jitted: Any, seen: set[int]) -> Iterator[str]:
    tree, scope = parse(jitted)
    yield _canonical(tree)
    yield from _parts(jitted.fn.__defaults__ or (), seen)
    for statement in tree.body:
        for node in ast.walk(statement):
            yield from _parts(resolve(node, scope), seen)


def parse(jitted: Any) -> tuple[ast.FunctionDef, dict[str, Any]]:
    """A jit function without its decorators and docstring, and the values of the outer names that it uses."""
    function = jitted.fn
    # `src` is what gets compiled, even if the file has been edited since.
    source = getattr(jitted, "src", None) or textwrap.dedent(inspect.getsource(function))
    tree = ast.parse(source).body[0]
    assert isinstance(tree, ast.FunctionDef)
    tree.decorator_list = []
    if ast.get_docstring(tree) is not None:
        del tree.body[0]
    scope = {name: value for name, value in function.__globals__.items() if name in function.__code__.co_names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            scope[name] = cell.cell_contents
    for name in function.__code__.co_varnames:
        scope.pop(name, None)
    return tree, scope


def resolve(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Name):
        return scope.get(node.id, _MISSING)
    if isinstance(node, ast.Attribute):
        owner = resolve(node.value, scope)
        if (inspect.ismodule(owner) and not owner.__name__.startswith("triton")) or isinstance(owner, type):
            return getattr(owner, node.attr, _MISSING)
    return _MISSING


def _canonical(node: Any) -> str:
    """Like `ast.dump`, but alike in every Python, since newer ones only add fields that are empty."""
    if isinstance(node, list):
        return f"[{','.join(map(_canonical, node))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (f"{name}={_canonical(value)}" for name, value in ast.iter_fields(node) if value not in (None, []))
    return f"{type(node).__name__}({','.join(fields)})"
