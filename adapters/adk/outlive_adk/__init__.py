"""Outlive for Google ADK."""
