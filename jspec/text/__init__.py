"""What goes in and comes out: tokenizers, conversations, images and prompts files."""
