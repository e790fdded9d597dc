"""Runs: where execution continues, and who owns it."""
