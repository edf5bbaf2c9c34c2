"""Training scripts for `accelerate launch`, and what they share. Not installed with the package."""
