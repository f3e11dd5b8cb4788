"""Persistent state of runs: manifests, databases, cache keys, series and baselines."""
