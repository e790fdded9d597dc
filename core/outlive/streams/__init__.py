"""A run's live events: its journal, and the text of replies that are still being written."""
