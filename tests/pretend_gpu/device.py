"""The pretend device: which tensors are on it, and what happens to each operation that reaches it."""

import os
import threading
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

CUDA = torch.device("cuda", 0)
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
_WITHOUT_A_KERNEL = _ALLOCATIONS | {"_unsafe_view", "lift_fresh", "set_", "resize_", "_local_scalar_dense"}
_WAITING = {
    "_local_scalar_dense",
    "item",
    "is_nonzero",
    "equal",
    "nonzero",
    "masked_select",
    "_unique2",
    "bincount",
}


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def on_gpu(tensor):
    """The mark is on the storage, so views and parameters need no class of their own."""
    with torch._C.DisableTorchFunction():
        return hasattr(tensor.untyped_storage(), "on_pretend_gpu")


def mark(value):
    with torch._C.DisableTorchFunction():
        for tensor in tensors_in(value):
            tensor.untyped_storage().on_pretend_gpu = True
    return value


@contextmanager
def unwatched():
    """Let operations see the CPU tensors that they really have."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def kernels_of(operation, args):
    """Return the kernels that an aten operation launches, taking each that computes as one."""
    name = operation.overloadpacket.__name__
    if operation.is_view or torch.Tag.inplace_view in operation.tags or name in _WITHOUT_A_KERNEL:
        return 0
    if not name.startswith("_foreach"):
        return int(operation.namespace == "aten")
    # One kernel takes the lists only if they agree in type and in layout.
    lists = [each for each in args if tensors_in(each) and not isinstance(each, torch.Tensor)]
    layouts = [{_layout(tensor) for tensor in row} for row in zip(*lists)]
    types = {tensor.dtype for each in lists for tensor in each}
    together = all(len(each) == 1 for each in layouts) and (len(types) == 1 or name == "_foreach_copy_")
    return 1 if together else len(lists[0])


def _layout(tensor):
    return tuple((size, stride) for size, stride in zip(tensor.shape, tensor.stride()) if size > 1)


def _caller():
    frames = [frame for frame in traceback.extract_stack() if "pretend_gpu" not in frame.filename]
    own = [frame for frame in frames if f"{os.sep}torch{os.sep}" not in frame.filename] or frames
    return f"{os.path.basename(own[-1].filename)}:{own[-1].lineno}"


class CountingMode(TorchDispatchMode):
    """Counts the operations that compute, on any device."""

    def __init__(self):
        super().__init__()
        self.launches = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.launches[operation.overloadpacket.__name__] += kernels_of(operation, args)
        return operation(*args, **(kwargs or {}))


class Device:
    def __init__(self):
        self.launches = Counter()
        """By name. A replayed graph is one."""
        self.waits = []
        """Where the host has waited for the device."""
        self.plans = set()
        """The shapes for which cuDNN has made a plan."""
        self.sync_debug_mode = "default"
        self.generator = torch.Generator()
        self.capturing = None
        self._thread = threading.local()
        self._process = os.getpid()

    def launch(self, name, count=1):
        if os.getpid() != self._process:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        if not self.capturing:
            self.launches[name] += count

    def wait(self):
        if self.capturing:
            raise AssertionError("the host waited during a capture, which leaves CUDA unusable")
        if self.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.sync_debug_mode == "warn":
            warnings.warn(f"called a synchronizing CUDA operation at {_caller()}", stacklevel=1)
        self.waits.append(_caller())

    @property
    def allocates(self):
        """Whether an operation without tensors among its arguments makes its result here."""
        return getattr(self._thread, "allocates", False)

    @contextmanager
    def allocating(self, here):
        before, self._thread.allocates = self.allocates, here
        try:
            yield
        finally:
            self._thread.allocates = before

    def compute(self, operation, args, kwargs):
        """Return an aten operation's result, with the device's own random numbers."""
        name = operation.overloadpacket.__name__
        if name in _ALLOCATIONS:
            return operation(*args, **kwargs).zero_()
        if name.startswith("conv") or (name in _PRODUCTS and "out" not in kwargs):
            return _in_float32(operation, args, kwargs)
        if torch.Tag.nondeterministic_seeded not in operation.tags:
            return operation(*args, **kwargs)
        host_state = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        result = operation(*args, **kwargs)
        self.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)
        return result


def _in_float32(operation, args, kwargs):
    """Sum in float32, as a GPU does. In half precision, some convolutions hang and older CPUs multiply slowly."""
    dtype = args[0].dtype
    if dtype.itemsize > 2:
        return operation(*args, **kwargs)
    result = operation(*[each.float() if torch.is_tensor(each) else each for each in args], **kwargs)
    if torch.is_tensor(result):
        return result.to(dtype)
    return tuple(None if each is None else each.to(dtype) for each in result)


def _waits(name, args):
    if name in ("index", "index_put", "index_put_"):
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return name in _WAITING


class DeviceMode(TorchDispatchMode):
    """Sees the aten operations, those of the backward pass too. A result is on the device if an argument is."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        device = self.device
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            tensors = tensors_in((args, kwargs))
            if not (any(map(on_gpu, tensors)) if tensors else device.allocates):
                return operation(*args, **kwargs)
            name = operation.overloadpacket.__name__
            if _waits(name, args):
                device.wait()
            kernels = kernels_of(operation, args)
            device.launch(name, kernels)
            if device.capturing and kernels:
                return mark(device.capturing.record(operation, args, kwargs))
            return mark(device.compute(operation, args, kwargs))
