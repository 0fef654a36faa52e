"""Neural language models, for rescoring lattices and n-best lists."""
