"""Parallel training of language models."""
