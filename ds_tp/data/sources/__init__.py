"""Finding the files of a source, and reading their rows or tokens."""
