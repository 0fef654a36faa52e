from asrkit.data.features import numpy_features

__all__ = ["numpy_features"]
