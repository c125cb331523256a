"""Input and output processing: tokenizers, conversations, images and prompts files."""
