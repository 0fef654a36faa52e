"""What watches a run: measurements, validation, logs and TensorBoard."""
