"""Arrays, tensors and random generators as plain data, and back.

Their content becomes bytes, because a checkpoint spends an archive entry on each array. Torch is
imported only where a tensor is met.
"""

import random
import zlib
from typing import Any

import numpy as np

# A small view of a larger array is saved alone, so that a window does not bring its data set.
_LARGEST_BASE = 1 << 20


def pack_array(array: Any, home: Any = None) -> dict[str, Any]:
    """A tensor on the device `home` is later unpacked to whichever device is home then."""
    if isinstance(array, np.ndarray | np.generic):
        shape = array.shape if isinstance(array, np.ndarray) else None
        return {"dtype": array.dtype.str, "shape": shape, "bytes": array.tobytes() or None}
    import torch

    copy = array.detach().to("cpu", copy=True)
    flat = copy.reshape(-1).clone(memory_format=torch.contiguous_format)
    return {
        "dtype": str(array.dtype).removeprefix("torch."),
        "shape": tuple(array.shape),
        "bytes": flat.view(torch.uint8).numpy().tobytes() if array.numel() else None,
        "strides": copy.stride(),  # The order of a sum, and so its rounding, follows them.
        "device": None if array.device == home else str(array.device),
        "parameter": array.requires_grad if isinstance(array, torch.nn.Parameter) else None,
    }


def checksum(array: Any) -> int:
    return zlib.crc32(pack_array(array)["bytes"] or b"")


def unpack_array(packed: dict[str, Any], home: Any = None, into: Any = None) -> Any:
    """The array, which is `into` itself if that has the right shape and type."""
    content = bytearray(packed["bytes"] or b"")
    if "device" in packed:
        return _unpack_tensor(packed, content, home, into)
    if packed["shape"] is None:
        return np.frombuffer(content, packed["dtype"])[0] if content else np.str_()
    array = np.frombuffer(content, packed["dtype"]).reshape(packed["shape"]).copy()
    if into is None or (into.shape, into.dtype) != (array.shape, array.dtype):
        return array
    if not into.flags.writeable:
        return into if into.tobytes() == content else array
    into[...] = array
    return into


def _unpack_tensor(packed: dict[str, Any], content: bytearray, home: Any, into: Any) -> Any:
    import torch

    dtype = getattr(torch, packed["dtype"])
    tensor = torch.empty_strided(packed["shape"], packed["strides"], dtype=dtype)
    if content:
        tensor.copy_(torch.frombuffer(content, dtype=dtype).view(tensor.shape))
    layout = (tensor.shape, tensor.dtype, tensor.stride())
    if into is not None and (into.shape, into.dtype, into.stride()) == layout:
        into.detach().copy_(tensor)
        return into
    tensor = tensor.to(packed["device"] or home)
    if packed["parameter"] is not None:
        return torch.nn.Parameter(tensor, requires_grad=packed["parameter"])
    return tensor


def as_view(array: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """The array whose memory this one shares, and the layout from which `view_of` remakes it."""
    if isinstance(array, np.generic):
        return None
    base: Any = array.base if isinstance(array, np.ndarray) else array._base
    if type(base) is not type(array) or base.dtype != array.dtype:
        return None
    if base.nbytes > max(_LARGEST_BASE, 16 * array.nbytes) or not array.nbytes:
        return None
    if isinstance(array, np.ndarray):
        offset = array.ctypes.data - base.ctypes.data
        return (base, (array.shape, array.strides, offset)) if base.flags.c_contiguous else None
    if not base.is_contiguous() or base.storage_offset():
        return None
    return base, (tuple(array.shape), array.stride(), array.storage_offset())


def view_of(base: Any, layout: tuple[Any, ...]) -> Any:
    shape, strides, offset = layout
    if isinstance(base, np.ndarray):
        return np.ndarray(shape, base.dtype, base, offset, strides)
    return base.as_strided(shape, strides, offset)


def generator_state(generator: Any) -> Any:
    """Of a generator of NumPy, Python or torch, or of the module `random` or `numpy.random`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState) or generator is np.random:
        return generator.get_state(legacy=False)
    if isinstance(generator, random.Random) or generator is random:
        return generator.getstate()
    return generator.get_state().numpy().tobytes()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState) or generator is np.random:
        generator.set_state(state)
    elif isinstance(generator, random.Random) or generator is random:
        generator.setstate(state)
    else:
        import torch

        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def new_generator(name: str, state: Any, home: Any = None) -> Any:
    """One that `state` fits. `name` is that of its class."""
    if isinstance(state, bytes):
        import torch

        fits_cpu = len(state) == len(torch.get_rng_state())
        return torch.Generator("cpu" if fits_cpu else home)
    if isinstance(state, tuple):
        return random.Random(0)
    kinds: dict[str, Any] = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
    bits = kinds[state["bit_generator"]](0)
    return np.random.RandomState(bits) if name == "RandomState" else np.random.Generator(bits)
