"""Running an audit: preflight checks, resuming, the main loop and the dry run."""
