"""Generating the images of every arm: clean, noise, external and crafted."""
