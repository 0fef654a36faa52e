from asrkit.data.features import LiveChunk, LiveFeatures

__all__ = ["LiveChunk", "LiveFeatures"]
