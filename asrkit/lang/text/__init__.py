"""Text normalisation, numbers, writing systems and NIST's transcript formats."""
