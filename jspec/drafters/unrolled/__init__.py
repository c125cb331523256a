"""A head run on a whole stored text at once, as training and the trials of its config need."""
