"""What only this repository's recipes need: downloads, and each corpus's layout."""
