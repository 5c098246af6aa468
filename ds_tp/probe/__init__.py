"""The parity probe, which decides on a tiny copy of a model how each of its blocks may run."""
