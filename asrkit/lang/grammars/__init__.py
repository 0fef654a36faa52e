"""Users' phrase lists and JSGF grammars, as acceptors of words."""
