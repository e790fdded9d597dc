"""One call of an effect, from the decorator to its recorded outcome."""
