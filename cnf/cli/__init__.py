"""The `cnf` command."""

from cnf.cli.app import main as main
