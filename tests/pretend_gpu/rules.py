"""CUDA's rules as Python code meets them: devices, transfers, autocast, and what goes to cuDNN."""

import torch
from torch.overrides import TorchFunctionMode

from tests.pretend_gpu.device import CUDA, mark, on_gpu, tensors_in, unwatched

# CUDA's lists, from torch.amp's documentation, as far as speech models use them.
_IN_HALF = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "mv", "einsum", "prelu"}
_IN_HALF |= {"conv1d", "conv2d", "conv_transpose1d", "scaled_dot_product_attention", "lstm", "gru"}
_IN_FLOAT32 = {
    "softmax",
    "log_softmax",
    "layer_norm",
    "group_norm",
    "softplus",
    "logsumexp",
    "norm",
    "normalize",
}
_IN_FLOAT32 |= {
    "sum",
    "cumsum",
    "prod",
    "exp",
    "expm1",
    "log",
    "log1p",
    "log2",
    "log10",
    "rsqrt",
    "reciprocal",
}
_IN_FLOAT32 |= {"pow", "__pow__", "square", "cross_entropy", "nll_loss", "mse_loss", "l1_loss", "kl_div"}
_IN_FLOAT32 |= {"cosine_similarity", "smooth_l1_loss", "binary_cross_entropy_with_logits"}

_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_ANY_DEVICES = {"_has_compatible_shallow_copy_type", "__set__", "_parse_to", "backward", "grad", "ctc_loss"}
_ANY_DEVICES |= {"_pack_padded_sequence", "_pad_packed_sequence", "lstm", "gru"}
_WITH_HOST_BATCH_SIZES = ("_pack_padded_sequence", "_pad_packed_sequence")


def _cast(value, dtype):
    if isinstance(value, (list, tuple)):
        return type(value)(_cast(item, dtype) for item in value)
    if torch.is_tensor(value) and value.is_floating_point() and value.dtype != torch.float64:
        return value.to(dtype)
    return value


def _is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _goes_to_cudnn(name, args, kwargs):
    """ATen keeps a depthwise convolution from cuDNN only if neither of its tensors has its channels last."""
    if name == "scaled_dot_product_attention":
        return torch.backends.cuda.cudnn_sdp_enabled() and args[0].dtype.itemsize == 2
    if not (name.startswith("conv") and torch.backends.cudnn.enabled):
        return False
    x, weight = args[:2]
    groups = args[6] if len(args) > 6 else kwargs.get("groups", 1)
    return not (groups == x.shape[1] > 1 and x.is_contiguous() and weight.is_contiguous())


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, device, to_gpu):
        ctx.device, ctx.to_gpu = device, to_gpu
        with unwatched():
            copy = x.clone()
        return mark(copy) if to_gpu else copy

    @staticmethod
    def backward(ctx, upstream):
        ctx.device.wait()
        return _Moved.apply(upstream, ctx.device, not ctx.to_gpu), None, None


class RulesMode(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name == "__get__":
            key = getattr(function.__self__, "__name__", "")
            return _PROPERTIES[key] if key in _PROPERTIES and on_gpu(args[0]) else function(*args)
        if name in ("to", "cuda", "cpu", "type_as"):
            return self._to(name, args[0], args[1:], dict(kwargs))
        if name == "copy_" and on_gpu(args[0]) != (torch.is_tensor(args[1]) and on_gpu(args[1])):
            return args[0].copy_(self._moved(args[1], on_gpu(args[0]), kwargs.get("non_blocking")))
        if kwargs.get("device") is not None and name != "_parse_to":
            return self._made_on(kwargs["device"], function, name, args, kwargs)
        tensors = tensors_in((args, kwargs))
        if not any(map(on_gpu, tensors)):
            with self.device.allocating(False):
                return function(*args, **kwargs)
        self._check(name, args, tensors)
        with self.device.allocating(name not in _WITH_HOST_BATCH_SIZES):
            return self._on_gpu(function, name, args, kwargs)

    def _check(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "tolist":
            self.device.wait()
        on_host = [tensor for tensor in tensors if not on_gpu(tensor) and (tensor.dim() or name == "stack")]
        if name in ("__getitem__", "__setitem__") and on_gpu(args[0]):
            if on_host or isinstance(args[1], list):  # they are copied to the device
                self.device.wait()
        elif on_host and name not in _ANY_DEVICES:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu"
            )

    def _on_gpu(self, function, name, args, kwargs):
        if (
            torch.is_autocast_enabled("cuda")
            and name in _IN_HALF | _IN_FLOAT32
            and not kwargs.keys() & {"out", "dtype"}
        ):
            dtype = torch.get_autocast_dtype("cuda") if name in _IN_HALF else torch.float32
            args = _cast(args, dtype)
            kwargs = {key: _cast(value, dtype) for key, value in kwargs.items()}
        if _goes_to_cudnn(name, args, kwargs):
            self.device.plans.add((name, args[0].shape, args[1].shape))
        if name == "dropout" and kwargs["training"] and kwargs["p"]:  # one kernel on a GPU
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if name in ("tolist", "__deepcopy__", "__repr__", "__format__"):
            with unwatched():
                return mark(function(*args, **kwargs))
        if name == "_pack_padded_sequence":
            data, batch_sizes = function(*args, **kwargs)
            return data, _Moved.apply(batch_sizes, self.device, False)
        if name == "_pad_packed_sequence":
            padded, lengths = function(*args, **kwargs)
            return padded, _Moved.apply(lengths, self.device, False)
        return function(*args, **kwargs)

    def _moved(self, x, to_gpu, non_blocking):
        if not torch.is_tensor(x) or on_gpu(x) == to_gpu:
            return x
        if self.device.capturing:
            raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture")
        if not non_blocking:
            self.device.wait()
        self.device.launch("copy between host and device")
        return _Moved.apply(x, self.device, to_gpu)

    def _to(self, name, x, args, kwargs):
        if name in ("cuda", "cpu"):
            return self._moved(x, name == "cuda", kwargs.get("non_blocking"))
        if args and torch.is_tensor(args[0]):
            return self._moved(x, on_gpu(args[0]), kwargs.get("non_blocking")).to(args[0].dtype)
        options = {key: kwargs.pop(key) for key in ("copy", "memory_format") if key in kwargs}
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return x.to(device)
        moved = x if device is None else self._moved(x, _is_cuda(device), non_blocking)
        return moved.to(dtype or x.dtype, **options)

    def _made_on(self, device, function, name, args, kwargs):
        to_gpu = _is_cuda(device)
        if not to_gpu and not any(map(on_gpu, tensors_in(args))):
            with self.device.allocating(False):
                return function(*args, **kwargs)
        kwargs = kwargs | {"device": "cpu"}
        if name in ("tensor", "as_tensor"):
            with self.device.allocating(False):
                return self._moved(function(*args, **kwargs), to_gpu, False)
        with self.device.allocating(to_gpu):
            made = function(*args, **kwargs)
        return made if on_gpu(made) == to_gpu else _Moved.apply(made, self.device, to_gpu)
