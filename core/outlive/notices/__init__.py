"""Telling the application's handlers of what has happened."""
