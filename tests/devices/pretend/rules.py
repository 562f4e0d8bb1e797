"""CUDA's rules: which devices an operator may mix, and which operators make the host wait."""

import torch

from tests.devices.pretend.hardware import Generator, indexed, pinned
from tests.devices.pretend.ledger import DeviceError, caller, ledger, thread, wait

CPU = torch.device("cpu")
# The host needs a value, or the result's size depends on one.
WAITING = {"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "bincount"}
WAITING |= {"_unique", "_unique2", "unique_dim", "unique_consecutive"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put"}


def place_of(tensor):
    return getattr(tensor, "place", None) or tensor.device


def result_device(operator, args, kwargs, tensors):
    """Raises where CUDA would, and notes each wait."""
    name = operator.overloadpacket.__name__
    if name == "_to_copy":
        return copied(args[0], indexed(kwargs.get("device") or place_of(args[0])), kwargs.get("non_blocking"))
    if name == "copy_":
        return copied(args[1], place_of(args[0]), args[2:] == (True,))
    if kwargs.get("device") is not None:
        places = {indexed(kwargs["device"])}
    elif name in INDEXING:
        places = indexing_places(*args[:3])
    else:  # a CPU scalar may be read, but not written
        written = args[0] if operator._schema.is_mutable and args else None
        places = {place_of(tensor) for tensor in tensors if tensor.ndim or place_of(tensor) != CPU or tensor is written}
    if len(places) > 1:
        raise DeviceError(f"{operator} got tensors on {sorted(map(str, places))}, at {caller()}")
    (place,) = places
    if name in WAITING or (operator is torch.ops.aten.repeat_interleave.Tensor and kwargs.get("output_size") is None):
        wait(name)
    if (generator := kwargs.get("generator")) is not None:
        own = Generator.living.get(generator._cdata, generator).device
        if own.type != place.type:
            raise DeviceError(f"{operator} on {place} got a generator of {own}, at {caller()}")
    return place


def copied(source, target, non_blocking):
    if {place_of(source).type, target.type} == {"cpu", "cuda"}:
        if thread.graph is not None or not non_blocking:
            wait(f"copy to {target.type}")
        elif target.type == "cuda" and source.untyped_storage() not in pinned:
            ledger.unpinned_uploads[caller()] += 1
    return target


def indexing_places(tensor, indices, values=None):
    """Indices may lie on the CPU, from where they are uploaded."""
    indices = [index for index in indices if index is not None]
    if any(index.dtype == torch.bool or place_of(index) == CPU for index in indices):
        wait("boolean or CPU index")
    places = {place_of(tensor), *({place_of(index) for index in indices} - {CPU})}
    return places | {place_of(values)} if values is not None and values.ndim else places
