"""The scenarios. Every module here is loaded, and none of them names a framework."""
