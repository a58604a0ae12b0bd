"""The trainer, and starting its ranks."""
