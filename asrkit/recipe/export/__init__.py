"""asrkit export: a trained system as one movable folder."""
