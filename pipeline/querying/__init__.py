"""Querying a run's targets within their query limits, and storing the responses."""
