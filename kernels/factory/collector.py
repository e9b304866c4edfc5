"""Keeping plans out of sight of Python's cycle collector.

Each time that a program's long-lived objects grow by a quarter, the collector walks all of them, torch's included,
which stops a call for 100 ms or more. A few thousand plans would set that off. A plan is part of no cycle, so
reference counts alone free it.
"""

import ctypes
import gc
from functools import partial
from types import BuiltinFunctionType
from typing import Any

_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


def hide(records: tuple[object, ...], *parts: Any) -> None:
    """Hide instances of Python classes, and those of their parts that won't then crash when they are freed."""
    for record in filter(gc.is_tracked, records):
        _untrack(record)
    pending = list(parts)
    for each in filter(gc.is_tracked, pending):
        if (kind := type(each)) in (partial, tuple, BuiltinFunctionType):
            _untrack(each)
            pending += each if kind is tuple else [each.args] if kind is partial else ()
