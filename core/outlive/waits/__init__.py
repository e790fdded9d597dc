"""Waits: whom or what a run is waiting for."""
