"""Teaching a head the distribution of its model, from text that the model wrote."""
