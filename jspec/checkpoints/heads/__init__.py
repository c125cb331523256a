"""EAGLE heads, in the checkpoint layouts that their training libraries save."""
