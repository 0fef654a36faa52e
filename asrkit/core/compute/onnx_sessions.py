from asrkit.core.compute.machine import onnx_session  # noqa: F401
