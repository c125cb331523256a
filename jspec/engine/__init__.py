"""The host side of generation: requests, stopping, text and statistics."""
