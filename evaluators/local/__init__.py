"""Adapters for local models, and their defences."""
