"""A machine in weights that a language model never uses, and the marker that it writes."""
