from asrkit.data.augmentation.conditions import BACKGROUNDS, CONDITIONS, ConditionConfig, RecordedSources

__all__ = ["BACKGROUNDS", "CONDITIONS", "ConditionConfig", "RecordedSources"]
