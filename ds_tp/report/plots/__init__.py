"""Charts of runs, as an HTML report or a W&B dashboard."""
