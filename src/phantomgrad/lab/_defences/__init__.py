"""Common defences, each tried on a phantom run, on an honest one, and on what it was made for."""
