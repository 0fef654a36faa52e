"""DDP with torch's hooks that send gradients in half precision."""

from __future__ import annotations

import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook, fp16_compress_hook
from torch.futures import Future

from asrkit.training.sync.ddp import Ddp


class Float16(Ddp):
    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        return fp16_compress_hook(dist.group.WORLD, bucket)  # type: ignore[arg-type]


class Bfloat16(Ddp):
    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        return bf16_compress_hook(dist.group.WORLD, bucket)  # type: ignore[arg-type]
