"""Loads classifiers by name, with their preprocessing, and defines the surrogate pools."""
