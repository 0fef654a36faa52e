"""prepare.sh: from a corpus to a data/ folder."""
