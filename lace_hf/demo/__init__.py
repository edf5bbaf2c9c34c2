"""The page of `lace demo`, on which to hear a recording in several settings."""
