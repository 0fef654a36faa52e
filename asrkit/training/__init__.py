"""The trainer. It knows nothing of speech: a `Task` gives it batches and losses."""

__all__: list[str] = []
