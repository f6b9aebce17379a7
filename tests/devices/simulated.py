"""A second device that computes on the CPU. As CUDA does, it refuses tensors from another device, and has autocast.

It counts the operations for which a GPU's host would have to wait. Importing it registers the device for good, so it
needs a process of its own.
"""

import traceback
from collections import Counter
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import torch.utils._device
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
WAITS = Counter()  # by the line of ours that caused them
PROPERTIES = SimpleNamespace(total_memory=80 * 10**9)


class _Module(backend_registration._DummyBackendModule):
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])
    get_device_properties = staticmethod(lambda device: PROPERTIES)
    get_rng_state = staticmethod(lambda device=None: torch.zeros(1, dtype=torch.uint8))
    set_rng_state = synchronize = staticmethod(lambda *_, **__: None)


backend_registration._setup_privateuseone_for_python_backend("sim", _Module())
DEVICE = torch.device("sim:0")
torch.autograd.set_multithreading_enabled(False)
torch.__future__.set_swap_module_params_on_conversion(True)  # or moving a model would untie its weights

_COPIES = (aten._to_copy, aten.copy_, aten._foreach_copy_)
_BY_INDEX = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_NEED_VALUES = (
    aten._local_scalar_dense,
    aten.is_nonzero,
    aten.equal,
    aten.nonzero,
    aten.masked_select,
    aten._unique2,
)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        differs = values.is_inference() != torch.is_inference_mode_enabled()
        with torch.inference_mode(values.is_inference()) if differs else nullcontext():
            tensor = cls._make_wrapper_subclass(
                cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
            )
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _compute(operation, *args, **kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __repr__(self):
        return f"OnDevice({self.on_host})"


def _is_here(value):
    return isinstance(value, OnDevice)


def _mixes_devices(operation, args, tensors):
    if operation.overloadpacket in _COPIES:
        return False
    if operation.overloadpacket in _BY_INDEX:  # the indices alone may be on the host
        tensors = [args[0], *args[2:3]]
    # As under CUDA, a scalar on the host counts as a number, unless it is what the operation works on in place.
    written = tensors[:1] if operation._schema.is_mutable else []
    return any(
        not _is_here(each) and (each.dim() > 0 or any(each is one for one in written)) for each in tensors
    )


def _waits(operation, args, tensors, to_host):
    kind = operation.overloadpacket
    if kind in _BY_INDEX:
        # An index on the host is uploaded by a copy that blocks.
        return any(
            index is not None and (index.dtype == torch.bool or not _is_here(index)) for index in args[1]
        )
    return kind in _NEED_VALUES or (
        kind in _COPIES and (to_host or (kind is not aten._to_copy and not _is_here(tensors[0])))
    )


def _mapped(function, value):
    """torch's tree_map would take most of a test's time."""
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, each) for each in value])
    return function(value) if isinstance(value, torch.Tensor | torch.device) else value


def _compute(operation, *args, **kwargs):
    def unwrapped(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        tensors.append(value)
        return value.on_host if _is_here(value) else value

    tensors = []
    on_host = _mapped(unwrapped, args), {name: _mapped(unwrapped, each) for name, each in kwargs.items()}
    to_host = kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cpu"
    if not to_host and _mixes_devices(operation, args, tensors):
        raise RuntimeError(f"{operation} got tensors on two devices.")
    if _waits(operation, args, tensors, to_host):
        frames = (
            frame for frame, _ in traceback.walk_stack(None) if "/lit_rlhf/" in frame.f_code.co_filename
        )
        WAITS[next((f"{frame.f_code.co_name}:{frame.f_lineno}" for frame in frames), "elsewhere")] += 1
    result = operation(*on_host[0], **on_host[1])
    if to_host:
        return result
    given = (
        {id(getattr(each, "on_host", each)): each for each in tensors} if operation._schema.is_mutable else {}
    )
    result = _mapped(lambda each: given[id(each)] if id(each) in given else OnDevice(each), result)
    reshapes = torch.Tag.inplace_view in operation.tags
    return return_and_correct_aliasing(operation, args, kwargs, result) if reshapes else result


def _in_16_bits(operation, *args, **kwargs):
    dtype = torch.get_autocast_dtype("sim")
    args, kwargs = tree_map_only(
        OnDevice, lambda each: each.to(dtype) if each.is_floating_point() else each, (args, kwargs)
    )
    with torch.autocast("sim", enabled=False):
        return operation(*args, **kwargs)


_LIBRARIES = _everything, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_everything.fallback(_compute, "PrivateUse1")
_everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
# These have a generic kernel, which would come before the fallback.
for _each in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.linspace.default,
    aten.copy_.default,
):
    _aten.impl(_each, partial(_compute, _each), "PrivateUse1")
for _each in (aten.arange.default, aten.arange.start, aten.arange.start_step):
    _aten.impl(_each, partial(_compute, _each), "PrivateUse1")
for _each in (aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.scaled_dot_product_attention):
    _aten.impl(_each.default, partial(_in_16_bits, _each.default), "AutocastPrivateUse1")


def _tensor_by_way_of_the_host(data, *, device=None, _make=torch.tensor, **options):
    """torch.tensor switches Python's dispatch off."""
    if device is not None and torch.device(device).type == "sim":
        return _make(data, **options).to(device)
    return _make(data, **options, **({} if device is None else {"device": device}))


torch.utils._device._device_constructors()  # which is cached, and must name torch's own function
torch.tensor = _tensor_by_way_of_the_host


class _Accelerator(Accelerator):
    setup_device = teardown = staticmethod(lambda *_: None)
    parse_devices = auto_device_count = staticmethod(lambda *_: 1)
    get_parallel_devices = staticmethod(lambda _: [DEVICE])
    is_available = staticmethod(lambda: True)
    name = staticmethod(lambda: "sim")


def trainer_options(precision="32-true"):
    plugins = [MixedPrecision(precision, "sim")] if precision == "bf16-mixed" else None
    return {"accelerator": _Accelerator(), "strategy": SingleDeviceStrategy(DEVICE), "plugins": plugins}
