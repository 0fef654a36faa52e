from asrkit.data.augmentation.pauses import PauseConfig, Pauses

__all__ = ["PauseConfig", "Pauses"]
