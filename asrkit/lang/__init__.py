"""Text normalisation, tokens, lexicons, n-gram models and the graphs L, G and P."""

__all__: list[str] = []
