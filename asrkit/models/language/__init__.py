"""Neural language models, which rescore what a search has found."""
