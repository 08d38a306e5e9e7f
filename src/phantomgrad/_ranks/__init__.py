"""What ranks tell each other, to prove that each weight gets the gradient of the whole job."""
