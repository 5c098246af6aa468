"""Fused attention on one block of queries and keys, with the log-sum-exp that lets blocks be merged."""
