"""Artifacts: named files with numbered versions, that belong to a session or to a user."""

from outlive.history.artifacts.service import Artifacts, Folder, Version

__all__ = ["Artifacts", "Folder", "Version"]
