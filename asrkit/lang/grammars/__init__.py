"""The user's own phrases and grammars, as acceptors of words."""
