"""Reads each kind of source into a data set: arrays, folders, built-in sets and users' functions."""
