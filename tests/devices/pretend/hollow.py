"""Weights without values, so that a model of its published size takes a pretend GPU's memory and none of the host's.

What is computed from them has no values either, and reads as zeros. Ids, masks and positions keep theirs.
"""

import torch

from tests.devices.pretend.rules import CPU, INDEXING

layouts = {}  # of results, by call. torch infers them in Python, slowly, and every layer asks the same


def hollow_result(operator, args, kwargs, place):
    """For an operator of which some input is a meta tensor."""
    if operator is torch.ops.aten._local_scalar_dense.default:
        return 0
    if operator.overloadpacket.__name__ in INDEXING:  # a mask's values give the shape
        return operator(*args[:2], *each_tensor(args[2:], to_meta), **kwargs)
    kwargs = kwargs | ({"device": "meta"} if "device" in kwargs else {})
    if (call := repr((operator, each_tensor(args, layout_of), kwargs))) in layouts:
        size, stride, dtype = layouts[call]
        result = torch.empty_strided(size, stride, dtype=dtype, device="meta")
    else:
        result = operator(*each_tensor(args, to_meta), **kwargs)
        is_new = not operator._schema.is_mutable and operator is not torch.ops.aten._unsafe_view.default
        if is_new and isinstance(result, torch.Tensor):
            layouts[call] = layout_of(result)
    return torch.zeros_like(result, device=CPU) if place == CPU else result


def each_tensor(value, function):
    if isinstance(value, list | tuple):
        return [each_tensor(item, function) for item in value]
    return function(value) if isinstance(value, torch.Tensor) else value


def to_meta(tensor):
    return tensor.to("meta")


def layout_of(tensor):
    return tensor.shape, tensor.stride(), tensor.dtype
