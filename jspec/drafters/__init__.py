"""The drafters, which propose tokens, and their common interface."""
