"""Rules about one forward and backward pass: is the gradient the derivative of the loss?"""
