"""Opening ONNX files for ONNX Runtime."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from asrkit.core.compute.threads import num_threads
from asrkit.core.errors import AsrkitError


def onnx_session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = num_threads()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no other base
        raise AsrkitError(f"{path} cannot be loaded ({error}). Export again.") from None
