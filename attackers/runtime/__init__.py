"""Device queries and model rewrites that make surrogate passes faster and smaller."""
