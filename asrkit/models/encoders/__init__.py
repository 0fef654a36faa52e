"""The encoders, one a file, and the table that `--model-type` reads."""
