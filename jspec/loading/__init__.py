"""From names to a model and a drafter on devices: the choice of kernels, drafter and memory."""
