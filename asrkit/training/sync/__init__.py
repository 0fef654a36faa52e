"""Ways of keeping the ranks' models in step, one file each."""
