"""The codec as a transformers model, and the .lace file format."""
