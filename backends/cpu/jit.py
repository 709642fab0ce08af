"""Turns LLVM IR into a function for this processor."""

import os
import re
import threading
from functools import cache
from typing import Any

_using_llvm = threading.RLock()  # its global context is not thread-safe
_engines: dict[str, Any] = {}  # by source; each owns its machine code
_FLOAT32_FUNCTION = re.compile(r"^declare float @(?P<name>\w+)f\((?P<arguments>.*)\)$", re.MULTILINE)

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
    """The function `name` of this source. Its machine code is never freed, so its address stays good."""
    with _using_llvm:
        if source not in _engines:
            _engines[source] = _compiled(source)
        return prototype(_engines[source].get_function_address(name))


def _compiled(source: str) -> Any:
    llvm = _llvm()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=cpu_features().flatten(), opt=2, jit=True
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)  # it makes the process's symbols known
    module = llvm.parse_assembly(_FLOAT32_FUNCTION.sub(_provided, source))
    module.verify()
    engine.add_module(module)
    engine.finalize_object()
    return engine


def _provided(declaration: re.Match[str]) -> str:
    """Define a float32 function that the C library lacks by its float64 one. Windows has no `hypotf`, for one.

    LLVM would link the missing function to the address 0, and the first call would crash the process.
    """
    name, count = declaration["name"], declaration["arguments"].count("float")
    if _llvm().address_of_symbol(f"{name}f"):
        return declaration[0]
    return "\n".join(
        [
            f"declare double @{name}({', '.join(['double'] * count)})",
            f"define internal float @{name}f({', '.join(f'float %a{i}' for i in range(count))}) {{",
            *[f"%wide{i} = fpext float %a{i} to double" for i in range(count)],
            f"%result = call double @{name}({', '.join(f'double %wide{i}' for i in range(count))})",
            "%narrow = fptrunc double %result to float",
            "ret float %narrow\n}",
        ]
    )
