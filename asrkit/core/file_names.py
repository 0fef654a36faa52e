from asrkit.core.outputs import file_name_for  # noqa: F401
