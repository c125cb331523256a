"""Array code: the state of a batch, and the functions that advance it."""
