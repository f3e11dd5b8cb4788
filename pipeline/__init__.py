"""From an audit file to a report: configuration, the run directory, the stages and scoring."""
