from asrkit.data.augmentation.spec_augment import AugmentConfig, draw_tempo

__all__ = ["AugmentConfig", "draw_tempo"]
