"""Answers before a run: what a layout will hold and send, and whether it computes the right gradients."""
