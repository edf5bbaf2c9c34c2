"""Text to speech on union-aligned LACE tokens."""
