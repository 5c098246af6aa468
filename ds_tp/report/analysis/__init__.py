"""What the metrics of runs say: their costs, advice on what to change, and which run to pick."""
