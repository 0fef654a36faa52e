from asrkit.losses.head import BatchTranscripts, Head, HeadContext, ModelOutput

__all__ = ["BatchTranscripts", "Head", "HeadContext", "ModelOutput"]
