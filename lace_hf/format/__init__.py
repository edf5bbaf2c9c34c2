"""The .lace container of docs/reference/format.md: bytes to integer arrays and back, without torch or a model."""
