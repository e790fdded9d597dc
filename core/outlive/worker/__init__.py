"""Workers: they take over dead runs, start queued ones, and settle what they can."""
