"""Text normalisation, and what differs between writing systems."""
