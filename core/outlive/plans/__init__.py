"""Plans: what a run was trying to do."""
