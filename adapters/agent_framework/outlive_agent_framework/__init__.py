"""Outlive for Microsoft Agent Framework."""
