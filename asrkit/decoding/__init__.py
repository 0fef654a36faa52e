"""Search and scoring."""

__all__: list[str] = []
