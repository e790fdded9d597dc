"""Outlive for Google ADK."""

from outlive_adk.artifacts import OutliveArtifactService
from outlive_adk.history import OutliveSessionService
from outlive_adk.services import register_services

__all__ = ["OutliveArtifactService", "OutliveSessionService", "register_services"]
