"""Reads new samples for a trained model."""
