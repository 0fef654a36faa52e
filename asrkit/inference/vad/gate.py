from asrkit.inference.vad import Chunk, SpeechGate

__all__ = ["Chunk", "SpeechGate"]
