"""Blind listening tests: a page for the raters, and MOS and SMOS from what they send back. Needs the `eval` extra."""
