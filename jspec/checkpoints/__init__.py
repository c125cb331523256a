"""Files to configs and weights."""
