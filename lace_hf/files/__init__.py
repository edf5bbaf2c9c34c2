"""Audio files to .lace files and back, in flat memory."""
