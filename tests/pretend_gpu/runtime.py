"""What stands in for torch.cuda, NCCL and Triton's launcher while the pretend GPU is in use."""

import os
import threading
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from tests.pretend_gpu.device import Device, DeviceMode, on_gpu, tensors_in, unwatched
from tests.pretend_gpu.rules import RulesMode


class Graph:
    """Like a CUDA graph, it keeps the kernels with their tensors and numbers, and none of the Python around them."""

    def __init__(self, device):
        self._device = device
        self._calls = []
        self._overwritten = []

    def record(self, operation, args, kwargs):
        for position, argument in enumerate(operation._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                written = args[position] if position < len(args) else kwargs.get(argument.name)
                self._overwritten += [(tensor.data, tensor.clone()) for tensor in tensors_in(written)]
        result = self._device.compute(operation, args, kwargs)
        call = _without_history([args, kwargs, result])
        self._calls.append((operation, torch.is_grad_enabled(), *call))
        return result

    @contextmanager
    def capturing(self):
        """A capture computes nothing, so whatever it has written is undone."""
        random_state = self._device.generator.get_state()
        self._device.capturing = self
        try:
            yield
        finally:
            self._device.capturing = None
            self._device.generator.set_state(random_state)
            with unwatched():
                while self._overwritten:
                    tensor, values = self._overwritten.pop()
                    tensor.copy_(values)

    def replay(self):
        self._device.launch("graph")
        with unwatched():
            for operation, grad_mode, args, kwargs, places in self._calls:
                with torch.set_grad_enabled(grad_mode):  # a CPU's LSTM asks for it
                    result = self._device.compute(operation, args, kwargs)
                for place, values in zip(tensors_in(places), tensors_in(result)):
                    place.copy_(values)


def _without_history(value):
    if isinstance(value, dict):
        return {key: _without_history(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_without_history(item) for item in value]
    return value.data if torch.is_tensor(value) else value


def _cuda_functions(device, gigabytes, bfloat16):
    stream = SimpleNamespace(wait_stream=lambda _: None, synchronize=device.wait)
    capability = (9, 0) if bfloat16 else (7, 5)
    properties = SimpleNamespace(
        name="Pretend GPU", total_memory=int(gigabytes * 1e9), major=capability[0], uuid=f"GPU-{os.getpid()}"
    )
    constants = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "get_device_capability": capability,
        "get_arch_list": ["sm_75", "sm_90"],
        "is_bf16_supported": bfloat16,
        "max_memory_allocated": 0,
        "max_memory_reserved": 0,
        "Stream": stream,
        "current_stream": stream,
        **dict.fromkeys(["set_device", "empty_cache", "graph_pool_handle"]),
        **dict.fromkeys(["stream", "device", "device_of"], nullcontext()),
    }
    return {name: lambda *_, value=value, **__: value for name, value in constants.items()} | {
        "synchronize": lambda *_: device.wait(),
        "manual_seed": device.generator.manual_seed,
        "manual_seed_all": device.generator.manual_seed,
        "get_rng_state": lambda *_: device.generator.get_state(),
        "set_rng_state": lambda state, *_: device.generator.set_state(state),
        "get_sync_debug_mode": lambda: device.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(device, "sync_debug_mode", mode),
        "is_current_stream_capturing": lambda: device.capturing is not None,
        "CUDAGraph": lambda: Graph(device),
        "graph": lambda graph, **_: graph.capturing(),
    }


def _triton(device, mode):
    """Return the patch that runs, skips or removes Triton."""
    from triton.runtime.interpreter import GridExecutor  # its import reads the variable that is patched below

    if mode == "missing":
        return mock.patch.dict(os.environ, TRITON_INTERPRET="0", CC="no such compiler")
    interpret = GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        if not all(map(on_gpu, tensors_in((args, kwargs)))):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        device.launch(executor.fn.__name__)
        if mode == "interpreted":
            with unwatched():
                interpret(executor, *args, **kwargs)

    return mock.patch.object(GridExecutor, "__call__", launch)


def _forget_the_hardware():
    from asrkit.fsa.path_sum import backend_for

    backend_for.cache_clear()


@contextmanager
def pretend_gpu(triton="missing", bfloat16=True, gigabytes=80):
    """Yield the `Device`, on a machine with one GPU.

    `triton` is "interpreted", which is slow; "skipped", which only counts the launches and leaves zeros; or
    "missing", as on a machine without a C compiler.
    """
    device = Device()
    run_backward = torch.autograd._engine_run_backward
    export_onnx = torch.onnx.export
    then = torch._C.Future.then
    init_process_group = dist.init_process_group

    def backward(*args, **kwargs):
        with RulesMode(device):
            return run_backward(*args, **kwargs)

    def watched(function):
        """Modes belong to one thread, and gloo runs a future's callbacks in its own."""

        def call(*args):
            with ExitStack() as modes:
                if not torch._C._len_torch_function_stack():
                    modes.enter_context(RulesMode(device))
                if not torch._C._len_torch_dispatch_stack():
                    modes.enter_context(DeviceMode(device))
                return function(*args)

        return call

    def export(module, inputs, *args, **kwargs):
        """The tracer cannot work beneath a mode."""
        assert len(set(map(on_gpu, tensors_in((inputs, module.state_dict()))))) == 1, "two devices"
        with unwatched():
            export_onnx(module, inputs, *args, **kwargs)

    def gloo_for_nccl(backend, *args, device_id=None, **kwargs):
        init_process_group("gloo", *args, **kwargs)

    cudnn_attention = torch.backends.cuda.cudnn_sdp_enabled()
    with ExitStack() as stack:
        stack.callback(torch.backends.cuda.enable_cudnn_sdp, cudnn_attention)
        torch.backends.cuda.enable_cudnn_sdp(True)
        _forget_the_hardware()
        stack.callback(_forget_the_hardware)
        for context in (
            _triton(device, triton),
            mock.patch.multiple(torch.cuda, **_cuda_functions(device, gigabytes, bfloat16)),
            # A torch that was built for CUDA would pin memory and ask for streams through these.
            mock.patch.multiple(
                torch.accelerator, is_available=lambda: False, current_accelerator=lambda **_: None
            ),
            mock.patch.object(torch.nn.RNNBase, "flatten_parameters", lambda _: None),
            mock.patch.object(torch.autograd, "_engine_run_backward", backward),
            mock.patch.object(torch.onnx, "export", export),
            mock.patch.object(
                torch.futures.Future, "__init__", lambda self, **_: torch._C.Future.__init__(self, [])
            ),
            mock.patch.object(threading.Thread, "run", watched(threading.Thread.run)),
            mock.patch.object(
                torch._C.Future, "then", lambda future, callback: then(future, watched(callback))
            ),
            mock.patch.object(dist, "init_process_group", gloo_for_nccl),
            mock.patch.object(torch, "compile", lambda function, **_: function),
            warnings.catch_warnings(),
            RulesMode(device),
            DeviceMode(device),
        ):
            stack.enter_context(context)
        warnings.filterwarnings("ignore", ".*pin_memory")
        yield device
