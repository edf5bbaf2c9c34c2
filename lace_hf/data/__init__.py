"""Corpora of speech, and token sets."""
