"""`python -m lace_hf` is the `lace` command."""

from .cli.main import main

main()
