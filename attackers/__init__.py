"""The attack loop and its pluggable components. Operates on tensors only."""
