"""Model cards, and publishing to the Hub. Not installed with the package."""
