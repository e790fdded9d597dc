"""Outlive for Google ADK."""

from outlive_adk.artifacts import OutliveArtifactService
from outlive_adk.history import OutliveSessionService

__all__ = ["OutliveArtifactService", "OutliveSessionService"]
