"""Whatever proposes tokens, behind one interface."""
