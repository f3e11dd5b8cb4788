"""Target adapters, one for each target kind, and the dispatchers that query them."""
