"""Recurrent layers under mixed precision."""

from typing import Any

import torch
from torch import Tensor, nn


class RecurrentLayer(nn.Module):
    """The base of a layer that holds an LSTM or a GRU.

    On a GPU, autocast gives cuDNN's RNNs float16 even when bfloat16 was asked for. The loss is not scaled then,
    so small gradients would underflow. The layer runs in float32 instead. TorchScript sees only its `forward`.
    """

    def __call__(self, x: Tensor, *others: Tensor) -> Any:
        if (
            x.is_cuda
            and torch.is_autocast_enabled("cuda")
            and torch.get_autocast_dtype("cuda") == torch.bfloat16
        ):
            with torch.autocast("cuda", enabled=False):
                return super().__call__(x.float(), *others)
        return super().__call__(x, *others)
