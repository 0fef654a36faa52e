"""The graphs L, G and P, and those of transcripts."""
