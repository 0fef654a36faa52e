"""From utterances to padded, augmented batches."""
