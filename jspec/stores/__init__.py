"""What layers remember between passes, and who holds it."""
