from asrkit.recipe.train.batch_size import choose_batches

__all__ = ["choose_batches"]
