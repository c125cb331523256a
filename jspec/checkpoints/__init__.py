"""Files to configs, weights and tokenizers."""
