"""Retention: erasing a user and pruning by age, without making a repeat possible."""
