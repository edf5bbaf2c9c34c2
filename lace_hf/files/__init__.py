"""Audio files to .lace files and back."""
