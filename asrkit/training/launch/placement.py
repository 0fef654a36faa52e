from asrkit.training.placement import LaunchConfig, find_placement, is_first_local_rank  # noqa: F401
