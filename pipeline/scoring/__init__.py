"""Metrics, statistics and verdicts, computed from stored responses."""
