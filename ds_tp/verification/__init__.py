"""Checking that a layout computes what one unmodified process does."""
