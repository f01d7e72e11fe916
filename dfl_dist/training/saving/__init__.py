"""Writes a run's folder, and resumes from it."""
