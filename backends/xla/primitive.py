"""A JAX primitive that is a kernel where one can serve, and the reference everywhere else.

XLA's own code reads a tensor once for each result, and copies a slot whose old value another result needs. The kernel
serves a program that is compiled for one CPU device. It has no derivative, cannot be sharded and does not exist in
another process, so the primitive also carries the reference's operations, and uses those for all such cases.
"""

import ctypes
import hashlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from trackopt.backends.arrays import Array
from trackopt.backends.cpu import jit
from trackopt.backends.cpu.kernels import compile_kernel
from trackopt.backends.cpu.source import llvm_source
from trackopt.backends.ir.signature import Signature
from trackopt.backends.xla.handler import handler_source

_STEP = core.Primitive("trackopt_step")
_STEP.multiple_results = True


def kernel_or_reference(
    signature: Signature,
    arguments: Sequence[Array],
    after: Sequence[Array],
    reference: Callable[[], list[Array]],
    n_kept: int,
) -> list[Array]:
    """The arrays that the program stores.

    Args:
        arguments: Those of the handler.
        after: Arrays that XLA must compute before it calls the kernel.
        reference: Computes the same arrays with JAX's operations.
        n_kept: How many of the first arguments the caller goes on using, so that the results must not overwrite them.
    """
    traced = jax.make_jaxpr(reference)()
    return _STEP.bind(*arguments, *after, *traced.consts, signature=signature, reference=traced.jaxpr, n_kept=n_kept)


def _on_reference(*operands: Array, signature: Signature, reference: core.Jaxpr, n_kept: int) -> list[Array]:
    return jax.core.eval_jaxpr(reference, operands[len(operands) - len(reference.constvars) :])


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], **options: Any) -> tuple[list[Array], list[Array]]:
    varying = [position for position, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def of_varying(*values: Array) -> list[Array]:
        operands = dict(enumerate(primals)) | dict(zip(varying, values, strict=True))
        return _on_reference(*operands.values(), **options)

    return jax.jvp(of_varying, [primals[at] for at in varying], [tangents[at] for at in varying])


def _batched(operands: Sequence[Array], axes: Sequence[int | None], **options: Any) -> tuple[list[Array], list[int]]:
    results = jax.vmap(partial(_on_reference, **options), in_axes=tuple(axes))(*operands)
    return results, [0] * len(results)


@cache
def _target(signature: Signature) -> str:
    """Registers the handler. Its name depends on the kernel alone, since JAX's cache on disk keeps names."""
    name = "trackopt_" + hashlib.sha256(llvm_source(signature).encode()).hexdigest()[:32]
    address = jit.function_address(handler_source(signature, compile_kernel(signature)), "handler", optimise=False)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.cast(address, ctypes.c_void_p)), platform="cpu")
    return name


_lower_reference = mlir.lower_fun(_on_reference, multiple_results=True)


def _lower_for_cpu(context: Any, *operands: object, **options: Any) -> Any:
    module, signature = context.module_context, options["signature"]
    if module.lowering_parameters.for_export or getattr(module.axis_context, "num_devices", None) != 1:
        return _lower_reference(context, *operands, **options)
    n_arguments = len(operands) - len(options["reference"].constvars)
    in_place = {position: position for position in range(options["n_kept"], len(signature.stores))}
    call = jax.ffi.ffi_lowering(_target(signature), operand_output_aliases=in_place)
    return call(context.replace(avals_in=context.avals_in[:n_arguments]), *operands[:n_arguments])


_STEP.def_impl(_on_reference)
_STEP.def_abstract_eval(lambda *operands, reference, **options: [result.aval for result in reference.outvars])
ad.primitive_jvps[_STEP] = _jvp
batching.primitive_batchers[_STEP] = _batched
mlir.register_lowering(_STEP, _lower_reference)
mlir.register_lowering(_STEP, _lower_for_cpu, platform="cpu")
