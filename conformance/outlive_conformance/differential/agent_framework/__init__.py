"""Microsoft Agent Framework: its driver and its programs."""
