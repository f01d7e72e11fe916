"""Holds out the test set, and deals the samples to the clients."""
