"""History: what was said on each thread, in the order in which it was stored."""
