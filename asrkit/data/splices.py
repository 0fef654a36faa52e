from asrkit.data.augmentation.splicing import Splice, draw_splice

__all__ = ["Splice", "draw_splice"]
