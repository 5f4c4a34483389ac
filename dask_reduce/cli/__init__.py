"""The command line. `main.py` is the entry point, and `commands/` has a module for each command."""
