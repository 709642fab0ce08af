"""What differs between torch's devices."""

import threading
from functools import cache
from itertools import chain, repeat
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage

_PLAIN = (Tensor, torch.nn.Parameter)
_WITHOUT_MEMORY = ("meta", "xla", "lazy")  # their tensors are nodes of a graph
_REGION_BITS = 38
# Above every real address, so that no tensor on the CPU seems to lie in one.
_REGIONS = chain.from_iterable(repeat(range(2**19, 2**24)))
_REGION_OF: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
_STORAGE_IN: WeakValueDictionary[int, UntypedStorage] = WeakValueDictionary()
_LOCK = threading.Lock()


def has_memory(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor of its device. A device that is written in Python has a subclass for those."""
    if tensor.is_cpu or tensor.is_cuda:
        return type(tensor) in _PLAIN
    return tensor.device.type not in _WITHOUT_MEMORY and type(tensor) in (*_PLAIN, _tensor_type(tensor.device))


@cache
def _tensor_type(device: torch.device) -> type:
    return type(torch.empty(0, device=device))


def has_float64(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda", "meta") or (device.type != "mps" and _computes_in_float64(device))


@cache
def _computes_in_float64(device: torch.device) -> bool:
    try:
        torch.ones(1, dtype=torch.float64, device=device).sum()
    except (TypeError, RuntimeError):
        return False
    return True


def address_of(tensor: Tensor) -> int:
    """On MPS `data_ptr` is a handle. So on such devices each storage gets made-up addresses, which show any overlap."""
    if tensor.is_cpu or tensor.is_cuda:
        return tensor.data_ptr()
    storage = tensor.untyped_storage()
    if storage not in _REGION_OF:
        with _LOCK:
            region = _REGION_OF.setdefault(storage, next(own for own in _REGIONS if own not in _STORAGE_IN))
            _STORAGE_IN[region] = storage
    return (_REGION_OF[storage] << _REGION_BITS) + int(tensor.storage_offset()) * tensor.itemsize
