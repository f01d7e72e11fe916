"""Decodes, caches and scales images."""
