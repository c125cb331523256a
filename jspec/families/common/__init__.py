"""What families share: reading a config, and assembling layers from tensors."""
