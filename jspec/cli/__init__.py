"""The `jspec` command."""
