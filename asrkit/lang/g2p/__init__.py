"""Grapheme-to-phoneme conversion: pronouncing the words that a lexicon lacks."""
