"""Rules about the difference between checkpoints."""
