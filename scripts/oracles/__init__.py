"""What the chip report and the tests both check jspec with. It needs no pytest."""
