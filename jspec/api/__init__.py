"""What users call: `LLM`, its settings and its results."""
