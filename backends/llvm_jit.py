"""Turns LLVM IR into a function for this processor."""

import threading
from functools import cache
from typing import Any

_compiling = threading.Lock()  # LLVM's global context is not thread-safe


@cache
def llvm() -> Any:
    import llvmlite.binding

    llvmlite.binding.initialize_native_target()
    llvmlite.binding.initialize_native_asmprinter()
    return llvmlite.binding


def compile_function(source: str, name: str, prototype: Any) -> Any:
    with _compiling:
        machine = (
            llvm()
            .Target.from_triple(llvm().get_process_triple())
            .create_target_machine(
                cpu=llvm().get_host_cpu_name(), features=llvm().get_host_cpu_features().flatten(), opt=2, jit=True
            )
        )
        module = llvm().parse_assembly(source)
        module.verify()
        engine = llvm().create_mcjit_compiler(module, machine)
        engine.finalize_object()
        function = prototype(engine.get_function_address(name))
        function.engine = engine  # it owns the machine code
        return function
