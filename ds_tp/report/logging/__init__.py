"""Logging while a run trains: to the terminal, the metrics file and W&B."""
