"""Drafters in the formats that their makers publish."""
