"""asrkit check and asrkit new: from a corpus to a recipe."""
