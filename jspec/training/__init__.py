"""Self-distillation of an EAGLE-3 head."""
