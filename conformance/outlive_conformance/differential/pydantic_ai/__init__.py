"""Programs for Pydantic AI."""
