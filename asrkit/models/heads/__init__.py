"""What sits on an encoder: output layers, their losses and their default searches."""
