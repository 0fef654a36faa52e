"""Tokens, and how words are spelt in them: by a lexicon, by G2P, or in characters or BPE pieces."""
