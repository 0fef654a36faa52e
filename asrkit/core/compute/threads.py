from asrkit.core.compute.kernels import for_each  # noqa: F401
