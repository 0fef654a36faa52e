"""Reading corpora in the forms that people keep them in. `recognition` chooses the reader."""
