from asrkit.inference.vad import (
    AudioProfile,
    SpeechSamples,
    SpeechSegmenter,
    measure_profile,
    profile_by_vocabulary,
)

__all__ = ["AudioProfile", "SpeechSamples", "SpeechSegmenter", "measure_profile", "profile_by_vocabulary"]
