"""The `sea-eval` command line."""

from sea_eval.cli.app import main as main
