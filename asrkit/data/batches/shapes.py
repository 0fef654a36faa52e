from asrkit.data.batch_shapes import FRAMES_MULTIPLE, Shape, choose_shapes, padded_frames, plan_shaped_batches

__all__ = ["FRAMES_MULTIPLE", "Shape", "choose_shapes", "padded_frames", "plan_shaped_batches"]
