"""JSON, CSV, HTML and terminal reports."""
