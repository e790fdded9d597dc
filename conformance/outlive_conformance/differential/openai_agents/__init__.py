"""The OpenAI Agents SDK: its driver and its programs."""
