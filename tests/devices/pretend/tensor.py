"""CPU memory that says it is on a GPU. Each operator is checked against the rules, then run by the CPU's kernel."""

import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.devices.pretend.hardware import allocate, hardware
from tests.devices.pretend.hollow import hollow_result
from tests.devices.pretend.ledger import ledger, thread, wait
from tests.devices.pretend.rules import CPU, place_of, result_device

ASK_DEVICE = torch.ops.prim.device.default
OUTSIDE_BACKEND = "outside_backend"  # what torch takes for the accelerator: see `allow_backward`


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, memory, place=None, requires_grad=False):
        if place is None:  # accelerate rebuilds a parameter by calling its class
            return torch.nn.Parameter(memory, requires_grad)
        self = torch.Tensor._make_subclass(cls, memory, False, dispatch_device=True, device_for_backend_keys=place)
        self.memory, self.place = memory, place
        return self

    def __init__(self, *_, **__):
        pass

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run(operator, args, kwargs or {})

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, value):
        torch.Tensor.data.__set__(self, value)
        self.memory, self.place = value.memory, value.place

    @property
    def grad(self):
        """The backward pass ignores devices, so a gradient is put beside its tensor here."""
        grad = torch.Tensor.grad.__get__(self)
        if grad is not None and place_of(grad) != self.place:
            self.grad = grad = GpuTensor(memory_of(grad), self.place)
        return grad

    @grad.setter
    def grad(self, value):
        torch.Tensor.grad.__set__(self, value)

    def tolist(self):
        wait("tolist")
        return self.memory.tolist()

    def numpy(self, *_, **__):
        raise TypeError(f"can't convert {self.place} device type tensor to numpy.")

    def __repr__(self):
        return f"{self.memory} on {self.place}"

    def __deepcopy__(self, memo):
        copy = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self) | {"memory": copy.memory})
        return copy

    def __reduce_ex__(self, protocol):
        return self.memory.__reduce_ex__(protocol)


class Factories(TorchDispatchMode):
    """Catches the operators that make a GPU tensor out of none."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the guard would slow every operator

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return run(operator, args, kwargs or {})


def run(operator, args, kwargs):
    # Autograd's engine would ask the driver about a GPU's streams, so it is told that everything is on the CPU. Only
    # torch's own derivatives run unchecked: whatever Python calls meanwhile, such as a recomputed layer, is checked.
    from_autograd = sys._getframe(2).f_code.co_name == "_engine_run_backward"
    if operator is ASK_DEVICE:
        return CPU if from_autograd else args[0].place
    tensors = tensors_in(*args, *kwargs.values())
    if kwargs.get("device") is not None and kwargs["device"].type == OUTSIDE_BACKEND:
        kwargs = kwargs | {"device": torch.device("cuda", kwargs["device"].index)}  # it was named by a bare number
    asks_for_gpu = kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cuda"
    if not asks_for_gpu and not any(isinstance(tensor, GpuTensor) for tensor in tensors):
        return operator(*args, **kwargs | ({"pin_memory": False} if kwargs.get("pin_memory") else {}))
    if from_autograd:
        place = torch.device(kwargs["device"]) if asks_for_gpu else max(map(place_of, tensors), key=str)
    else:
        place = result_device(operator, args, kwargs, tensors)
    args, kwargs = memory_of(args), {name: memory_of(value) for name, value in kwargs.items()}
    if asks_for_gpu:
        kwargs["device"] = CPU
    is_hollow = hardware.is_hollow and not operator.is_view and any(memory_of(own).is_meta for own in tensors)
    result = hollow_result(operator, args, kwargs, place) if is_hollow else operator(*args, **kwargs)
    if not operator.is_view and place.type == "cuda":
        for memory in tensors_in(result):
            allocate(memory, place)
        if thread.graph is not None:
            thread.graph.record(operator, args, kwargs, result, place)
        else:
            ledger.launches[operator.overloadpacket.__name__] += 1
    return placed(result, place, {id(memory_of(tensor)): tensor for tensor in tensors})


def placed(result, place, inputs):
    """The CPU's result on `place`. What an operator wrote in place is returned as the tensor that it was given."""
    if isinstance(result, list | tuple):
        return type(result)(placed(item, place, inputs) for item in result)
    if not isinstance(result, torch.Tensor):
        return result
    if (given := inputs.get(id(result))) is None:
        return GpuTensor(result, place) if place.type == "cuda" else result
    if given is not result and (given.shape, given.stride()) != (result.shape, result.stride()):
        given.data = GpuTensor(result, place)  # resized, as by out=
    return given


def memory_of(value):
    if isinstance(value, list | tuple):
        return [memory_of(item) for item in value]
    return value.memory if isinstance(value, GpuTensor) else value


def tensors_in(*values):
    items = [item for value in values for item in (value if isinstance(value, list | tuple) else (value,))]
    return [item for item in items if isinstance(item, torch.Tensor)]
