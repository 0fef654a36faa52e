"""Reading audio files and resampling them."""
