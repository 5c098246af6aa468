"""`make bench-gpu`: speed and memory on one GPU."""
