"""A transformers model as it is given: its config, its names on disk and its initialisation."""
