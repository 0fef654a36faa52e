"""Word lattices and their n-best lists."""
