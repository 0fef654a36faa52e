"""Readers for the formats that corpora come in. `formats` lists them, and `discovery` chooses among them."""
