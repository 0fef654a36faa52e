from asrkit.training.launch import launch  # noqa: F401
