"""The .lace container: bytes to integer arrays and back. Nothing here needs torch or a model."""
