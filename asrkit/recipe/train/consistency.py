from asrkit.recipe.train.training_model import ConsistencyConfig

__all__ = ["ConsistencyConfig"]
