"""Outlive for Pydantic AI."""
