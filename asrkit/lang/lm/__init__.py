"""N-gram language models: estimating, reading and writing them."""
