"""Rules about a training loop: what becomes of the gradient, and of the weights."""
