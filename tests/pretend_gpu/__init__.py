"""A pretend GPU: tensors with CPU data that report `cuda`, and obey its rules for devices and autocast.

    with pretend_gpu() as gpu:
        ...
    gpu.launches, gpu.waits, gpu.plans

It shows what would crash on a GPU, and counts what would be slow. It cannot show a race between streams, a graph's
use of memory, or anything that torch.compile makes.
"""

from tests.pretend_gpu.runtime import pretend_gpu

__all__ = ["pretend_gpu"]
