from asrkit.data.augmentation.conditions import NoiseConfig, find_noise

__all__ = ["NoiseConfig", "find_noise"]
