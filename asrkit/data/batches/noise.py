from asrkit.data.augmentation.conditions import NoiseConfig, find_noise

__all__ = ["NoiseConfig", "find_noise"]


def NoiseFiles(paths, config):  # type: ignore
    return paths, config
