"""Turns texts into tokens or characters."""
