"""Audio files and speech corpora."""
