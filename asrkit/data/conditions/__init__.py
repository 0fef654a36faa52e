"""What speech meets outside a quiet booth: rooms, other sounds, telephones and codecs."""
