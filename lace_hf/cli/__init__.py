"""The `lace` command."""
