"""From IR to machine code in this process, by way of the disk cache."""

import contextlib
import ctypes
import functools
import hashlib
import os
import threading
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from foretune.kernels.backends import trust
from foretune.kernels.errors import CompileError
from foretune.kernels.folders import cache_folder

VERSION = f"llvmlite {llvmlite.__version__}"


class LlvmTarget(NamedTuple):
    """A processor, in LLVM's words."""

    triple: str
    cpu: str
    features: str


class Source(NamedTuple):
    """IR, and how much is left to LLVM."""

    ir: str
    optimise: bool = False
    """Run the full pipeline, with its loop vectoriser. Otherwise the code is selected as it is written."""


_lock = threading.RLock()
# A function's address, and its library. That is never dropped, since other threads may be running its code.
_loaded: dict[Source, tuple[int, Any]] = {}


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    # Forking waits for a compile in another thread, whose locks the child could never take.
    os.register_at_fork(
        before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_renew_lock
    )


@functools.cache
def host_target() -> LlvmTarget:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return LlvmTarget(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def load(source: Source, name: str = "task", imports: dict[str, Any] | None = None) -> int:
    """The address of the module's one public function. `imports` are the C functions that it calls, beside libc's."""
    if found := _loaded.get(source):
        return found[0]
    with _lock:
        if source not in _loaded:
            builder = llvm.JITLibraryBuilder().add_object_img(object_code(source)).add_current_process()
            for symbol, function in (imports or {}).items():
                builder.import_symbol(symbol, ctypes.cast(function, ctypes.c_void_p).value)
            try:
                library = builder.export_symbol(name).link(_linker(), _key(source))
            except RuntimeError as error:
                raise CompileError(f"LLVM can't load the generated code: {error}") from None
            _loaded[source] = int(library[name]), library
    return _loaded[source][0]


def object_code(source: Source) -> bytes:
    """The host's object file for `source`. Whatever is wrong with the disk cache costs a compile and nothing else."""
    key, cache = _key(source), cache_folder()
    path = cache / "cpu" / f"{key}.o"

    def signed(code: bytes) -> bytes:
        # With the key in the checksum, another processor's code is refused even under this one's file name.
        return hashlib.sha256(key.encode() + code).digest() + code

    with contextlib.suppress(OSError):
        if trust.may_load(path, cache) and (content := path.read_bytes()) == signed(content[32:]):
            return content[32:]
    code = compile_for(source, host_target())
    trust.store(path, signed(code), cache)
    return code


def compile_for(source: Source, target: LlvmTarget) -> bytes:
    with _lock:
        return bytes(_machine(target).emit_object(_optimised(source, target)))


def assembly(source: Source, target: LlvmTarget) -> str:
    with _lock:
        return str(_machine(target).emit_assembly(_optimised(source, target)))


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:40]


def _key(source: Source) -> str:
    return digest(VERSION, str(llvm.llvm_version_info), *host_target(), str(source.optimise), source.ir)


def _optimised(source: Source, target: LlvmTarget) -> Any:
    machine = _machine(target)
    try:
        module = llvm.parse_assembly(source.ir)
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
    except RuntimeError as error:
        raise CompileError(f"LLVM rejects the generated code: {error}") from None
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    if source.optimise:
        passes = builder.getModulePassManager()
    else:
        passes = llvm.create_new_module_pass_manager()
        passes.add_simplify_cfg_pass()
        passes.add_sroa_pass()
        passes.add_loop_rotate_pass()
    passes.run(module, builder)
    return module


@functools.cache
def _machine(target: LlvmTarget) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(_machine(host_target()), suppress_errors=True)
