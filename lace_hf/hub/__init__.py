"""Finding, naming and loading the files of models: bundled, local and published."""
