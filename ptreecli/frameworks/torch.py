"""PyTorch's tensors, parameters and DTensors. Import this module only where they are wanted."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Hashable
from typing import Any

from ptreecli.arrays import windows
from ptreecli.arrays.bits import bits_of, split_nibbles
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import BY_NAME, ElementType
from ptreecli.arrays.facts import Facts
from ptreecli.arrays.windows import Shape, Window
from ptreecli.errors import MissingExtraError, UsageError
from ptreecli.frameworks.pieces import Pieces, Process

try:
    import torch
except ImportError as error:
    # It is no extra of ours, since the right build depends on the machine.
    hint = "Install it: pip install torch"
    raise MissingExtraError("loading tensors needs PyTorch", hint=hint) from error

_PAIRS = "float4_e2m1fn_x2"  # Two elements in a byte along the last axis, the low half first.
_FLOAT4 = BY_NAME["float4_e2m1fn"]
_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_SHARED = {name for name in _DTYPES if name in BY_NAME and BY_NAME[name].bits >= 8}
# Such as complex32 and bits8, which are stored as unsigned integers with a note.
_RAW = {name for name in _DTYPES.keys() - _SHARED if name != _PAIRS and name[0] != "q"}


def dtype_name(tensor: Any) -> str:
    """Of the elements that it is stored as."""
    name = _NAMES[tensor.dtype]
    if name in _RAW:
        return f"uint{8 * tensor.dtype.itemsize}"
    return _FLOAT4.name if name == _PAIRS else name


def raw_dtype(tensor: Any) -> str | None:
    return name if (name := _NAMES[tensor.dtype]) in _RAW else None


def shape_of(tensor: Any) -> Shape:
    _check_dense(tensor)
    return windows.extents(_unpacked(tensor, windows.whole(tuple(tensor.shape))))


def take_apart(tensor: Any) -> Pieces:
    shape, local, window = shape_of(tensor), _local(tensor), window_of(tensor)
    if local.is_meta:
        hint = "Save the real tensor. Meta tensors are for the `like` of load."
        raise UsageError("save: a meta tensor has no elements", hint=hint)
    if local.numel() and not local.untyped_storage().nbytes():
        hint = "Save the model's state_dict(), not the parameters that FSDP has freed."
        raise UsageError("save: the tensor's memory has been freed", hint=hint)
    _wait_for_stream(local)
    facts, process = Facts(torch_dtype=raw_dtype(tensor)), None
    if _is_distributed(tensor):
        facts = facts._replace(sharding=_sharding(tensor))
        if tensor.device_mesh.size() > 1:
            process = Process(torch.distributed.get_rank(), torch.distributed.get_world_size())
    shards = {} if window is None else {window: local}
    return Pieces(BY_NAME[dtype_name(tensor)], shape, shards, _to_host, facts, process)


def to_numpy(tensor: Any) -> Array:
    pieces = take_apart(tensor)
    if (whole := windows.whole(pieces.shape)) not in pieces.shards:
        hint = "Call its full_tensor() first."
        raise UsageError("this process holds only a shard of the DTensor", hint=hint)
    return _to_host(pieces.shards[whole], windows.selector(whole))


def tie_key(tensor: Any) -> Hashable | None:
    _check_dense(tensor)
    if not tensor.numel():
        return None
    local = _local(tensor)
    # Not the address, which is null for all meta tensors and empty shards.
    view = local.untyped_storage()._cdata, local.storage_offset(), local.stride()
    return *view, tensor.shape, tensor.dtype, local.is_conj(), local.is_neg()


def window_of(tensor: Any) -> Window | None:
    """What this process holds of it. None if it is outside the mesh."""
    spans = list(windows.whole(tuple(tensor.shape)))
    if _is_distributed(tensor):
        mesh = tensor.device_mesh
        if (coordinate := mesh.get_coordinate()) is None:
            return None
        for axis, mesh_axis in _cuts(tensor):
            start, stop = spans[axis]
            step = -(-(stop - start) // mesh.size(mesh_axis))  # As torch.chunk cuts.
            start = min(start + step * coordinate[mesh_axis], stop)
            spans[axis] = start, min(start + step, stop)
        if windows.extents(tuple(spans)) != tuple(_local(tensor).shape):
            raise _irregular(tensor)
    return _unpacked(tensor, tuple(spans))


def dtype_for(element: ElementType, shape: Shape, raw: str | None = None) -> Any:
    """The dtype that holds an array of this type, given its note `torch_dtype`."""
    if raw is not None and raw in _RAW and element.name == f"uint{8 * _DTYPES[raw].itemsize}":
        return _DTYPES[raw]
    if element == _FLOAT4 and shape and not shape[-1] % 2 and _PAIRS in _DTYPES:
        return _DTYPES[_PAIRS]
    if element.name not in _SHARED:
        hint = "Load this leaf as numpy, or give it a template of another dtype and `cast=True`."
        raise UsageError(f"PyTorch has no {element} of shape {list(shape)}", hint=hint)
    return _DTYPES[element.name]


def from_host(array: Array, dtype: Any) -> Any:
    """A tensor over the memory of a C-contiguous array."""
    if _NAMES[dtype] == _PAIRS:
        array = bits_of(array)[..., ::2] | bits_of(array)[..., 1::2] << 4
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(array.view(_carrier(dtype))).view(dtype)


def like(template: Any, array: Array | None) -> Any:
    """The tensor of which `array` is `window_of(template)`, placed as the template is."""
    local = _local(template)
    if array is None:
        tensor = torch.empty_like(local)
    else:
        tensor = from_host(array, template.dtype).reshape(local.shape)
        tensor = tensor if local.is_meta else tensor.to(local.device)
    if _is_distributed(template):
        mesh, placements = template.device_mesh, template.placements
        stride = torch.empty(template.shape, device="meta").stride()
        tensor = _dtensor().from_local(
            tensor, mesh, placements, shape=template.shape, stride=stride
        )
    if isinstance(template, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, template.requires_grad)
    return tensor.requires_grad_(template.requires_grad)


def memory_of(tensor: Any) -> tuple[Any, Callable[[Any], Any]]:
    """What a load fills in place of `window_of(tensor)`: a numpy view of it, a function that takes
    it block by block, or None for a buffer. And the function that ends the load, given that."""
    local = _local(tensor)
    steps = zip(local.stride(), local.shape, strict=True)
    if local.is_meta or (local.numel() and not local.untyped_storage().nbytes()):
        hint = "Call the model's to_empty() first, and pass its state_dict()."
        raise UsageError("load: this tensor of `into` has no memory", hint=hint)
    if local.numel() and any(extent > 1 and not stride for stride, extent in steps):
        hint = "Clone it first, or use `like`."
        raise UsageError("load: the elements of this tensor of `into` overlap", hint=hint)
    _wait_for_stream(local)
    is_packed = _NAMES[local.dtype] == _PAIRS  # A block might end within a byte.

    @torch.inference_mode()  # type: ignore[untyped-decorator, unused-ignore]
    def put(window: Window, block: Array) -> None:
        part = local[windows.selector(window)]
        part.copy_(from_host(block, local.dtype).reshape(part.shape))

    def finish(buffer: Any) -> Any:
        if is_packed and buffer is not None:
            put(windows.whole(tuple(local.shape)), buffer)
        torch.autograd.graph.increment_version(tensor)  # Or a pending backward would use it.
        return tensor

    if is_packed or local.device.type != "cpu" or local.is_conj() or local.is_neg():
        return None if is_packed else put, finish
    view = _to_host(local, (...,))
    return view if view.flags.writeable else put, finish  # Older numpy views it read-only.


def _wait_for_stream(local: Any) -> None:
    """Copies run on ptree's threads, whose streams know nothing of what the caller has queued."""
    if local.device.type in ("cuda", "xpu"):
        getattr(torch, local.device.type).current_stream(local.device).synchronize()


def _to_host(shard: Any, index: tuple[Any, ...]) -> Array:
    """A view on a CPU."""
    if _NAMES[shard.dtype] == _PAIRS:
        *outer, last, _ = index
        packed = _to_host(torch.atleast_1d(shard.view(torch.uint8)), (*outer, ...))
        packed = packed[..., last.start // 2 : -(-last.stop // 2)]
        halves = split_nibbles(packed)
        first = last.start % 2
        return halves[..., first : first + last.stop - last.start].view(_FLOAT4.numpy)
    carrier = _DTYPES[_carrier(shard.dtype)]
    part = shard[index].resolve_conj().resolve_neg().view(carrier).cpu()
    # Not Tensor.numpy(), after which the storage could never be resized, as FSDP needs.
    return np.from_dlpack(part).view(BY_NAME[dtype_name(shard)].numpy)


def _carrier(dtype: Any) -> str:
    """A dtype of the same width that both numpy and PyTorch have."""
    return "complex128" if dtype.itemsize == 16 else f"int{8 * dtype.itemsize}"


def _unpacked(tensor: Any, window: Window) -> Window:
    if _NAMES[tensor.dtype] != _PAIRS:
        return window
    *outer, (start, stop) = window or ((0, 1),)
    return (*outer, (2 * start, 2 * stop))


def _check_dense(tensor: Any) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        what, hint = "an uninitialised parameter", "Run the module once first."
    elif tensor.is_quantized:
        what, hint = "a quantised tensor", "Use its dequantize(), or its int_repr() and scales."
    elif tensor.is_nested or tensor.layout != torch.strided:
        what, hint = "a sparse or nested tensor", "Use to_dense(), or the tensors that it holds."
    elif type(local := _local(tensor)).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        what, hint = f"a {type(local).__name__}", "Use the plain tensors that it holds."
    else:
        return
    raise UsageError(f"{what} is not a plain array of elements", hint=hint)


def _dtensor() -> Any:
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def _is_distributed(tensor: Any) -> bool:
    return isinstance(tensor, _dtensor())


def _local(tensor: Any) -> Any:
    if not _is_distributed(tensor):
        return tensor.detach()
    with torch.no_grad():
        local = tensor.to_local()
    return (local.wait() if hasattr(local, "wait") else local).detach()  # It may be on its way.


def _cuts(tensor: Any) -> list[tuple[int, int]]:
    """The axis and the mesh axis of each cut, the outermost first."""
    cuts: list[tuple[int, int]] = []
    for mesh_axis, placement in reversed(list(enumerate(tensor.placements))):
        if placement.is_partial():
            hint = "Call redistribute() to reduce it first."
            raise UsageError("the DTensor holds partial values", hint=hint)
        if placement.is_replicate():
            continue
        axis, factor = placement.dim % tensor.ndim, getattr(placement, "split_factor", 1)
        later = math.prod(tensor.device_mesh.size(other) for on, other in cuts if on == axis)
        if factor not in (1, later):
            raise _irregular(tensor)
        # With a factor, FSDP has cut what tensor parallelism had cut already.
        cuts.insert(0 if factor == 1 else len(cuts), (axis, mesh_axis))
    return cuts


def _irregular(tensor: Any) -> UsageError:
    message = f"the DTensor's shard is not one block, as {tensor.placements} would cut it"
    return UsageError(message, hint="Call redistribute() with Shard and Replicate.")


def _sharding(tensor: Any) -> str:
    mesh, cuts = tensor.device_mesh, _cuts(tensor)
    names = mesh.mesh_dim_names or [f"dim{n}" for n in range(mesh.ndim)]
    axes = ["+".join(names[n] for on, n in cuts if on == a) or "-" for a in range(tensor.ndim)]
    extents = ",".join(f"{name}={size}" for name, size in zip(names, mesh.shape, strict=True))
    return f"{','.join(axes) if cuts else 'replicated'} on {extents}"
