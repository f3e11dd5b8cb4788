"""The schema of an audit file, and its loader. Validation loads no model."""
