"""Studies: grids of attacks, such as the paper's tables, run as audits. Entry point: `runner`."""
