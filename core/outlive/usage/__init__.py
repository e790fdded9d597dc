"""Usage: what each run cost."""
