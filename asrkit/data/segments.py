from asrkit.data.audio.cuts import Segment, is_manifest, read_segments

__all__ = ["Segment", "is_manifest", "read_segments"]
