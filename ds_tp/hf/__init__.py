"""An unmodified transformers model: its config, its names on disk and its initialisation."""
