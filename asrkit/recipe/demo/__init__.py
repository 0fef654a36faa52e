"""A whole recipe on speech that is synthesised on the spot."""
