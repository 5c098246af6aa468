"""Measuring a step: its time, work, memory and communication, on each rank and over all."""
