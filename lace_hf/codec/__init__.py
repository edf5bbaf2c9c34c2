"""The codec as a transformers model."""
