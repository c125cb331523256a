"""The operations that layers call. XLA defines each, and a back end takes it or declines."""
