"""Measures the mean model and the clients' own models."""
