"""One model loader for each name scheme."""
