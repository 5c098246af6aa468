"""Estimates of a layout's memory, traffic and time, made before launch."""
