"""A torch device on host memory. Like MPS it has no float64, and like any GPU it does not mix with the CPU's tensors.

Importing this makes it the process's accelerator for good, so its tests have a process of their own.
"""

from collections import Counter

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
DEVICE = torch.device("standin:0")
torch.standin.get_rng_state = lambda device: torch.get_rng_state()
torch.standin.set_rng_state = lambda state, device: torch.set_rng_state(state)
aten = torch.ops.aten
operators = Counter()  # what has run on the device, by name. Reading from it counts as "download".

_MAY_MIX = (aten.copy_.default, aten.index.Tensor)
_READS = (aten._local_scalar_dense.default, aten.equal.default)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, memory):
        if memory.dtype in (torch.float64, torch.complex128):
            raise TypeError("this device has no float64")
        layout = {"strides": memory.stride(), "storage_offset": memory.storage_offset(), "dtype": memory.dtype}
        tensor = cls._make_wrapper_subclass(cls, memory.shape, device=DEVICE, **layout)
        tensor.memory = memory
        return tensor

    def __repr__(self):
        return f"OnDevice({self.memory})"

    def __reduce_ex__(self, protocol):
        return self.memory.__reduce_ex__(protocol)

    def untyped_storage(self):
        return self.memory.untyped_storage()

    def numpy(self, *, force=False):
        return self.detach().cpu().numpy() if force else super().numpy()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        given = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if operator not in _MAY_MIX and any(tensor.is_cpu and tensor.ndim for tensor in given):
            raise RuntimeError(f"{operator} was given tensors on two devices")
        if operator.overloadpacket in (aten.index_add, aten.index_add_):
            assert len(args[2].memory.unique()) == len(args[2]), "a GPU would add these rows in any order"
        host_args, host_kwargs = pytree.tree_map_only(cls, lambda tensor: tensor.memory, (args, dict(kwargs or {})))
        goes_to_host = torch.device(host_kwargs.get("device") or DEVICE).type == "cpu"
        is_download = operator in _READS or (goes_to_host and operator is aten._to_copy.default)
        operators["download" if is_download else operator.overloadpacket.__name__] += 1
        if "device" in host_kwargs:
            host_kwargs["device"] = "cpu"
        result = operator(*host_args, **host_kwargs)
        if torch.Tag.inplace_view in operator.tags:  # such as squeeze_, which changes the wrapper's shape too
            return return_and_correct_aliasing(operator, args, kwargs or {}, args[0])
        if goes_to_host:
            return result
        written = {id(tensor.memory): tensor for tensor in given if operator._schema.is_mutable and not tensor.is_cpu}
        return pytree.tree_map_only(
            torch.Tensor, lambda new: written[id(new)] if id(new) in written else cls(new), result
        )


def _factory(operator):
    return lambda *args, **kwargs: OnDevice(operator(*args, **kwargs | {"device": "cpu"}))


def _copy_from(source, target, non_blocking=False):
    getattr(target, "memory", target).copy_(getattr(source, "memory", source))
    return target


_LIBRARY = torch.library.Library("aten", "IMPL", "PrivateUse1")
_LIBRARY.impl("_copy_from", _copy_from)
for _operator in (aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.eye.m):
    _LIBRARY.impl(_operator, _factory(_operator))
for _operator in (aten.arange.default, aten.arange.start, aten.arange.start_step):
    _LIBRARY.impl(_operator, _factory(_operator))
