"""Turns LLVM IR into a function for this processor."""

import os
import threading
from functools import cache
from typing import Any

_using_llvm = threading.RLock()  # its global context is not thread-safe

if hasattr(os, "register_at_fork"):  # a fork waits for a compilation, whose locks the child would inherit
    os.register_at_fork(
        before=_using_llvm.acquire, after_in_parent=_using_llvm.release, after_in_child=_using_llvm.release
    )


@cache
def _llvm() -> Any:
    import llvmlite.binding

    llvmlite.binding.initialize_native_target()
    llvmlite.binding.initialize_native_asmprinter()
    return llvmlite.binding


@cache
def cpu_features() -> Any:
    with _using_llvm:
        return _llvm().get_host_cpu_features()


def compile_function(source: str, name: str, prototype: Any) -> Any:
    with _using_llvm:
        llvm = _llvm()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=cpu_features().flatten(), opt=2, jit=True
        )
        module = llvm.parse_assembly(source)
        module.verify()
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        function = prototype(engine.get_function_address(name))
        function.engine = engine  # it owns the machine code
        return function
