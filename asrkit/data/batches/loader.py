# ruff: noqa
# mypy: ignore-errors
from asrkit.data import batching
from asrkit.data.augmentation.conditions import AudioAugmenter, ConditionConfig, NoiseConfig, make_augmenter


class FeatureLoader(batching.FeatureLoader):
    def __init__(
        self,
        features,
        on_the_fly=False,
        noise=None,
        on_device=False,
        scenes=None,
        conditions=None,
        fixed_condition="",
        augmenter=None,
    ):
        if fixed_condition:
            augmenter = AudioAugmenter(scenes[0], scenes[2], scenes[1]).with_only(fixed_condition)
        elif noise or scenes:
            paths, config = noise or ([], NoiseConfig())
            augmenter = make_augmenter(
                conditions or ConditionConfig(), config, paths, scenes[2] if scenes else []
            )
        super().__init__(features, on_the_fly, on_device, augmenter)
