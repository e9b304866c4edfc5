"""Keeping plans out of sight of Python's cycle collector.

Each time that a program's long-lived objects grow by a quarter, the collector walks all of them, torch's included,
which stops a call for 100 ms or more. A few thousand plans would set that off. A plan is part of no cycle, so
reference counts alone free it.
"""

import ctypes
import functools
import gc
from types import BuiltinFunctionType, FunctionType

_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


def hide(*records: object) -> None:
    """Hide tuples, and instances of classes that are written in Python. Other types may crash when they are freed."""
    for record in records:
        _untrack(record)


def hide_callables(*callables: object) -> None:
    """Hide what may be hidden of these and their bound state. A Python function and its cells may not be."""
    for each in callables:
        if type(each) is functools.partial:
            _untrack(each)
            _untrack(each.args)
            if inner := [*filter(callable, each.args)]:
                hide_callables(*inner)
        elif type(each) is BuiltinFunctionType:
            _untrack(each)
            if type(state := each.__self__) is tuple:
                _untrack(state)
        elif type(each) is FunctionType and each.__closure__:
            hide(*[x for x in gc.get_referents(each) if type(x) is tuple])
            hide_callables(*[x for x in gc.get_referents(*each.__closure__) if type(x) is not FunctionType])
