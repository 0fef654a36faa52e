from asrkit.data.batching import Batch, BatchConfig, Batches, collate, plan_batches

__all__ = ["Batch", "BatchConfig", "Batches", "collate", "plan_batches"]
