"""The implementations of the commands other than `run`, `attack`, `report` and `study`."""
