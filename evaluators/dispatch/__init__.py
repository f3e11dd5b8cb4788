"""Delivery of queries to targets: batching, rate limits, retries and stop conditions."""
