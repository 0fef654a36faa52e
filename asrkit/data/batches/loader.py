from asrkit.data.batching import FeatureLoader

__all__ = ["FeatureLoader"]
