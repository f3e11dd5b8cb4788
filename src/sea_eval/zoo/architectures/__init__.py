"""Network architectures that no dependency provides."""
