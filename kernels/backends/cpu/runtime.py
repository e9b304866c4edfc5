"""The way from a Python call into a task on torch's threads.

A task is a generated `void task(frame, worker, workers)`. `Task` writes one, and `launch_of` makes it a `Launch`. The
launch is a built-in function whose body is generated too, which costs a fifth of a call through ctypes.
"""

import ctypes
import functools
import re
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from foretune.kernels import torch_internals
from foretune.kernels.backends import forks
from foretune.kernels.backends.base import Launch
from foretune.kernels.backends.cpu import compiler
from foretune.kernels.backends.cpu.host import openmp_functions, usable_cores
from foretune.kernels.backends.cpu.ir import Function, Reg, module_of
from foretune.kernels.errors import UsageError
from foretune.kernels.ops.base import MAX_TENSORS
from foretune.kernels.ops.geometry import Scalars, Tensors

ATask = TypeVar("ATask", bound="Task")

# The frame of one call, in 8-byte words. The counter has a cache line to itself.
_BINDING, _WORKERS, _OUT, _TENSORS = range(4)
_SCALARS = _TENSORS + MAX_TENSORS
_COUNTER = (_SCALARS + MAX_TENSORS // 2 + 8) & -8
# A binding: what is the same in every call of one launch.
_TASK, _THREADS, _RELEASES_GIL, _PARAMETERS = range(4)

# Below this much work a call is over before another thread could make use of the GIL.
_WORK_THAT_RELEASES_GIL = 32768
_METH_FASTCALL = 0x80
_TO_NEAREST = 1
_SPINS_BEFORE_YIELDING = 2000


class Task:
    """A task being written into `f`. Each of `workers` threads runs it, with its own number in `worker`.

    A subclass writes its code in `__init__`, whose arguments are all that decides the code. Sizes and threads don't.
    """

    is_left_to_llvm = False
    """Whether its loops are scalar ones, for LLVM to vectorise."""
    source: compiler.Source

    @classmethod
    def written(cls: type[ATask], *arguments: Hashable) -> ATask:
        """The task for these arguments, with its `source`. It is written once."""
        task: ATask = _written(cls, arguments)  # type: ignore[arg-type]
        return task

    def __init__(self) -> None:
        self.f = Function("task", "void", "ptr", "i64", "i64")
        self._frame, self.worker, self.workers = self.f.parameters
        self._parameters = _word(self._frame, _BINDING, "ptr").at(_PARAMETERS, "i64")
        self.out = _word(self._frame, _OUT, "ptr")
        self.scalars = self._frame.at(_SCALARS, "i64")
        """A pointer to the call's scalars, as floats."""

    def parameter(self, index: Reg | int, type: str = "i64") -> Reg:
        """One of the binding's parameters."""
        return _word(self._parameters, index, type)

    def parameters(self, count: int) -> list[Reg]:
        return [self.parameter(index) for index in range(count)]

    def tensor(self, index: Reg | int) -> Reg:
        """An address. The tensors are any scratch, the inputs, and all outputs but `out`, which is number -1."""
        return _word(self._frame.at(_TENSORS, "i64"), index, "ptr")

    def count(self, step: Reg | int = 1) -> Reg:
        """Add to a counter that starts each call at zero, and give its old value.

        A thread that reads a count sees all that the threads before it wrote before they counted.
        """
        counter = self._frame.at(_COUNTER, "i64")
        return self.f.emit("i64", f"atomicrmw add {counter}, {self.f.integer(step)} acq_rel")

    def wait_until(self, count: Reg) -> None:
        """Count once, and wait until the counter has reached `count`: a barrier among the call's threads."""
        f = self.f
        seen, spins = f.variable(self.count() + 1), f.variable(0)
        with f.until(seen, count):
            spins.set(spins.get() + 1)
            # The thread that is awaited may need this very core.
            with f.when(spins.get() > _SPINS_BEFORE_YIELDING):
                f.call("i32", "sched_yield")
            seen.set(f.emit("i64", f"load atomic i64, {self._frame.at(_COUNTER, 'i64')} acquire, align 8"))


@functools.lru_cache(maxsize=1024)
def _written(kind: Any, arguments: tuple[Hashable, ...]) -> Any:
    task = kind(*arguments)
    task.source = compiler.Source(module_of(task.f), task.is_left_to_llvm)
    return task


class Binding(NamedTuple):
    """A task, and all that is the same in every call of one geometry."""

    source: compiler.Source
    threads: int
    """The most that it runs on."""
    work: int
    """About how many elements it handles."""
    parameters: Sequence[int]
    scratch: int = 0
    """How many floats each call is given for its own use, if any."""
    outputs: int = 1


def launch_of(binding: Binding) -> Launch:
    source, threads, work, parameters, scratch, outputs = binding
    words = (compiler.load(source), min(threads, usable_cores()), work >= _WORK_THAT_RELEASES_GIL, *parameters)
    launch: Launch = functools.partial(_entry(), struct.pack(f"{len(words)}q", *words))
    if scratch:
        allocate = torch_internals.cpu_allocator((scratch,), (1,), torch.float32)
        launch = functools.partial(_with_scratch, launch, allocate)
    return launch if outputs == 1 else functools.partial(_with_several_outputs, launch)


def _with_scratch(launch: Launch, allocate: Callable[[], Tensor], out: Any, tensors: Tensors, scalars: Scalars) -> None:
    launch(out, (allocate(), *tensors), scalars)


def _with_several_outputs(launch: Launch, outs: Tensors, tensors: Tensors, scalars: Scalars) -> None:
    launch(outs[0], (*tensors, *outs[1:]), scalars)


def warm() -> None:
    """Put the entry's own code in the disk cache."""
    compiler.object_code(_entry_source(bool(_openmp())))


def threads_available() -> int:
    """The most threads that a call from this thread can have."""
    limits = [limit() for limit in openmp_functions("omp_get_thread_limit").values()]
    return min(usable_cores(), _thread_limit(), *limits) if _openmp() else 1


def _thread_limit() -> int:
    # OpenMP's threads don't survive a fork, and it would wait for them for ever.
    return 1 if forks.in_child else torch.get_num_threads()


def _refuse() -> NoReturn:
    raise UsageError("a kernel was given a tensor with no memory; was its storage freed or resized to 0?")


@functools.cache
def _entry() -> Callable[..., object]:
    """The built-in function `launch(binding, out, tensors, scalars)`, whose `binding` is packed as bytes."""
    source = _entry_source(bool(_openmp()))
    # All are in Python's stable ABI.
    python = {name: ctypes.pythonapi[name] for name in re.findall(r"@(Py\w+)", source.ir)}
    name, function = ctypes.create_string_buffer(b"launch"), compiler.load(source, "launch", python | _openmp())
    # A `PyMethodDef`, at which the function points until the interpreter is gone.
    method = (ctypes.c_void_p * 4)(ctypes.addressof(name), function, _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((name, method)))
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    helpers = torch_internals.data_ptr, _thread_limit, _refuse
    entry: Callable[..., object] = prototype(("PyCFunction_NewEx", ctypes.pythonapi))(method, helpers, None)
    return entry


def _openmp() -> dict[str, Any]:
    """The functions of the OpenMP runtime that torch has loaded, or nothing, and then one thread does it all.

    A pool of our own would compete with torch's, whose idle threads spin.
    """
    return openmp_functions("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


@functools.cache
def _entry_source(threaded: bool) -> compiler.Source:
    f = Function("launch", "ptr", "ptr", "ptr", "i64")
    helpers, arguments, argument_count = f.parameters
    null = f.constant("ptr", 0)

    def item(sequence: Reg, index: Reg | int) -> Reg:
        return f.call("ptr", "PyTuple_GetItem", sequence, f.integer(index))

    def call(callable: Reg, argument: Reg) -> Reg:
        name = "PyObject_CallFunctionObjArgs"
        f.declarations[name] = f"declare ptr @{name}(ptr, ...)"
        return f.emit("ptr", f"call ptr (ptr, ...) @{name}({callable}, {argument}, {null})")

    def refuse_when(condition: Reg) -> None:
        with f.when(condition):
            with f.when(f.call("ptr", "PyErr_Occurred").compare("eq", null)):
                call(item(helpers, 2), null)
            f.give_back(null)

    def positive_result(callable: Reg, argument: Reg) -> Reg:
        result = call(callable, argument)
        refuse_when(result.compare("eq", null))
        number = f.call("i64", "PyLong_AsLongLong", result)
        f.call("void", "Py_DecRef", result)
        refuse_when(number <= 0)
        return number

    def length(sequence: Reg) -> Reg:
        size = f.call("i64", "PyTuple_Size", sequence)
        refuse_when(size.compare("ugt", MAX_TENSORS))
        return size

    refuse_when(argument_count.compare("ne", 4))
    packed, out, tensors, scalars = (_word(arguments, index, "ptr") for index in range(4))
    binding, data_ptr = f.call("ptr", "PyBytes_AsString", packed), item(helpers, 0)
    frame = f.buffer(8 * (_COUNTER + 8))
    frame.at(_BINDING, "i64").store(binding)
    frame.at(_COUNTER, "i64").store(f.integer(0))
    frame.at(_OUT, "i64").store(positive_result(data_ptr, out))
    with f.loop(0, length(tensors)) as index:
        frame.at(index + _TENSORS, "i64").store(positive_result(data_ptr, item(tensors, index)))
    with f.loop(0, length(scalars)) as index:
        number = f.call("double", "PyFloat_AsDouble", item(scalars, index)).cast("fptrunc", "float")
        refuse_when(f.call("ptr", "PyErr_Occurred").compare("ne", null))
        # Rounding to bfloat16 relies on every NaN being a plain one.
        frame.at(_SCALARS, "i64").at(index, "float").store(number.compare("eq", number).select(number, float("nan")))

    workers, saved = f.variable(1), f.variable(null)
    if threaded:
        threads = _word(binding, _THREADS)
        with f.when(threads > 1):
            workers.set(threads.min(positive_result(item(helpers, 1), null)))
    with f.when(_word(binding, _RELEASES_GIL) > 0):
        saved.set(f.call("ptr", "PyEval_SaveThread"))
    with f.when(workers.get() <= 1):
        _run_task(frame, f.integer(0), f.integer(1))
    if threaded:
        with f.when(workers.get() > 1):
            frame.at(_WORKERS, "i64").store(workers.get())
            # Always the whole team, as torch does: OpenMP ends the threads that a smaller team leaves out.
            member, zero = Reg(f, "ptr", "@member"), f.constant("i32", 0)
            f.call("void", "GOMP_parallel", member, frame, zero, zero)
    with f.when(saved.get().compare("ne", null)):
        f.call("void", "PyEval_RestoreThread", saved.get())
    f.give_back(f.call("ptr", "PyBool_FromLong", f.integer(1)))
    return compiler.Source(module_of(f, _team_member()) if threaded else module_of(f))


def _team_member() -> Function:
    f = Function("member", "void", "ptr")
    (frame,) = f.parameters
    worker = f.call("i32", "omp_get_thread_num").cast("zext", "i64")
    workers = f.call("i32", "omp_get_num_threads").cast("zext", "i64").min(_word(frame, _WORKERS))
    with f.when(worker < workers):
        _run_task(frame, worker, workers)
    return f


def _run_task(frame: Reg, worker: Reg, workers: Reg) -> None:
    """Rounding to nearest, whatever the thread's setting is. The exponentials find a whole number by adding."""
    f = frame.function
    rounding = f.call("i32", "llvm.get.rounding")
    with f.when(rounding.compare("ne", _TO_NEAREST)):
        f.call("void", "llvm.set.rounding", f.constant("i32", _TO_NEAREST))
    f.call("void", _word(_word(frame, _BINDING, "ptr"), _TASK, "ptr"), frame, worker, workers)
    with f.when(rounding.compare("ne", _TO_NEAREST)):
        f.call("void", "llvm.set.rounding", rounding)


def _word(block: Reg, index: Reg | int, type: str = "i64") -> Reg:
    return block.at(index, "i64").load(type)
