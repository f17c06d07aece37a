"""Model files: reading them, and checking that they are the ones meant."""
