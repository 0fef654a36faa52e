from asrkit.core.compute.machine import map_in_processes  # noqa: F401
