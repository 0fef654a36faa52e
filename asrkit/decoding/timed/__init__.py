"""Words with times, and the files that hold them."""
