"""Sharding a transformers model, or any module, in place."""
