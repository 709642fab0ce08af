"""Turns LLVM IR into a function for this processor."""

import os
import threading
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any, TypeVar

Function = TypeVar("Function")

_using_llvm = threading.RLock()  # its global context is not thread-safe
_engines: dict[str, Any] = {}  # by source; each owns its machine code

if hasattr(os, "register_at_fork"):  # a fork waits for a compilation, whose locks the child would inherit
    os.register_at_fork(
        before=_using_llvm.acquire, after_in_parent=_using_llvm.release, after_in_child=_using_llvm.release
    )


@cache
def _llvm() -> ModuleType:
    import llvmlite.binding

    llvmlite.binding.initialize_native_target()
    llvmlite.binding.initialize_native_asmprinter()
    return llvmlite.binding


def cpu_name() -> str:
    return _llvm().get_host_cpu_name()


@cache
def cpu_features() -> Any:
    with _using_llvm:
        return _llvm().get_host_cpu_features()


@cache
def load_library(name: str) -> bool:
    """Let compiled code call this library, and say whether the system has it."""
    with _using_llvm:
        try:
            _llvm().load_library_permanently(name)
        except RuntimeError:
            return False
        return True


@cache
def has_symbol(name: str) -> bool:
    """Whether compiled code can call this function of the process."""
    with _using_llvm:
        if not _engines:
            _engine_for("", optimise=False)  # LLVM learns the process's symbols when it makes an engine
        return bool(_llvm().address_of_symbol(name))


def function_address(source: str, name: str, optimise: bool = True) -> int:
    """Where the function `name` of this source is. Its machine code is never freed, so the address stays good.

    Code that mostly calls other functions gains little from `optimise`, and compiles much sooner without it.
    """
    with _using_llvm:
        return _engine_for(source, optimise).get_function_address(name)


def compile_function(source: str, name: str, prototype: Callable[[int], Function]) -> Function:
    """The function `name` of this source, to be called through a ctypes prototype."""
    return prototype(function_address(source, name))


def _engine_for(source: str, optimise: bool) -> Any:
    if source not in _engines:
        llvm = _llvm()
        module = llvm.parse_assembly(source)
        module.verify()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=cpu_name(), features=cpu_features().flatten(), opt=2 if optimise else 0, jit=True
        )
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        _engines[source] = engine
    return _engines[source]
