"""Adapters for hosted services."""
