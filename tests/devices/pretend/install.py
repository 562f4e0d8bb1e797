"""Makes torch believe in the pretend GPUs. It needs torch's CUDA build, but no driver."""

import threading
from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import SimpleNamespace

import torch
import torch._dynamo  # before the patches, since it reads some of their names as it loads
import torch.nn.functional as F
from torch.utils import backend_registration

from tests.devices.pretend.attention import attention
from tests.devices.pretend.graphs import Graph, capture
from tests.devices.pretend.hardware import Generator, allocated, hardware, indexed, memory_info, pin_memory
from tests.devices.pretend.ledger import thread, wait
from tests.devices.pretend.tensor import OUTSIDE_BACKEND, Factories, GpuTensor

IGNORED = ("_lazy_init", "init", "synchronize", "empty_cache", "reset_peak_memory_stats")
IGNORED += ("manual_seed", "manual_seed_all", "set_rng_state", "set_rng_state_all")  # the CPU's generator serves


def install():
    """Changes the whole process, for good. Call it before importing transformers."""
    if torch.version.cuda is None or torch.cuda.is_available():
        raise RuntimeError("The pretend GPUs need torch's CUDA build, and no real GPU in sight. Run: make test-devices")
    torch._C._ensureCUDADeviceGuardSet()
    allow_backward()
    for name, function in driver().items():
        for module in (torch.cuda, torch.cuda.random, torch.accelerator):
            if hasattr(module, name):
                setattr(module, name, function)
    torch.Generator, torch.Tensor.pin_memory, F.scaled_dot_product_attention = Generator, pin_memory, attention
    # `Module.to` must make new parameters: assigning to `.data` cannot change a tensor's class.
    torch._has_compatible_shallow_copy_type = lambda old, new: isinstance(old, GpuTensor) == isinstance(new, GpuTensor)
    start_thread = threading.Thread._bootstrap_inner
    threading.Thread._bootstrap_inner = lambda self: (catch_factories(), start_thread(self))
    catch_factories()
    import_module("tests.devices.pretend.kernels")


def allow_backward():
    """Autograd asks the driver for the accelerator's streams. An outside backend takes that role from CUDA."""
    backend_registration._setup_privateuseone_for_python_backend(OUTSIDE_BACKEND)
    torch.autograd.set_multithreading_enabled(False)


def catch_factories():
    torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor(device="cuda") would bypass the mode
    torch._C._push_on_torch_dispatch_stack(Factories())


def driver():
    """The functions of `torch.cuda` and `torch.accelerator` that would ask it."""
    random_state = torch.zeros(16, dtype=torch.uint8)
    return dict.fromkeys(IGNORED, lambda *_, **__: None) | {
        "is_available": lambda: True,
        "current_accelerator": lambda **_: torch.device("cuda"),
        "device_count": lambda: hardware.count,
        "current_device": lambda: thread.device_index,
        "current_device_index": lambda: thread.device_index,
        "set_device": set_device,
        "set_device_index": set_device,
        "device": on_device,
        "get_device_name": lambda *_: "Pretend GPU",
        "get_device_capability": lambda device=None: hardware.capability,
        "get_device_properties": properties,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or hardware.capability >= (8, 0),
        "mem_get_info": memory_info,
        "get_memory_info": memory_info,
        "memory_allocated": memory_allocated,
        "memory_reserved": memory_allocated,
        "max_memory_allocated": memory_allocated,
        "get_rng_state": lambda *_: random_state,
        "get_rng_state_all": lambda: [random_state] * hardware.count,
        "Stream": Stream,
        "current_stream": lambda *_: Stream(),
        "stream": lambda _: nullcontext(),
        "CUDAGraph": Graph,
        "graph": capture,
        "graph_pool_handle": object,
        "device_of": lambda tensor: on_device(tensor.device) if tensor.is_cuda else nullcontext(),
        "is_current_stream_capturing": lambda: thread.graph is not None,
    }


class Stream:
    """Every operator has finished by the time it returns."""

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass

    def is_capturing(self):
        return thread.graph is not None

    def record_event(self):
        return SimpleNamespace(synchronize=lambda: wait("event"))


def set_device(device):
    thread.device_index = indexed(device).index


@contextmanager
def on_device(device):
    before = thread.device_index
    set_device(device)
    try:
        yield
    finally:
        thread.device_index = before


def memory_allocated(device=None):
    return allocated[indexed(device).index]


def properties(device=None):
    major, minor = hardware.capability
    total = memory_info(device)[1]
    return SimpleNamespace(name="Pretend GPU", total_memory=total, major=major, minor=minor, multi_processor_count=128)
