"""Reports: the data in `model`, and one module for each way to show or store it."""
