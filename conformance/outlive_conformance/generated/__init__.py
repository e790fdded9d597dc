"""Programs from a grammar, run as jobs and in each framework, and judged by P2 and P8."""
