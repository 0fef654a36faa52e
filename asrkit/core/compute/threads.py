import sys

from asrkit.core.compute import kernels
from asrkit.core.compute.kernels import for_each  # noqa: F401

sys.modules[__name__] = kernels
