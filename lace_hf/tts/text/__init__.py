"""The front end: text is split into sentences, normalised, and turned into phonemes. It knows of no model."""
