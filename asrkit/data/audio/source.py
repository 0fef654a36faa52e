from asrkit.data.audio.stream import AudioSource

__all__ = ["AudioSource"]
