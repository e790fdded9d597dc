"""Google ADK: its driver and its programs."""
