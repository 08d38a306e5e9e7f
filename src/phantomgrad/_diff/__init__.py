"""Checkpoint forensics: what training did to the weights, from the files alone.

`checkpoint` opens the files, `pairing` matches their tensors, and `survey` streams each pair
once into a small summary. The rules take leads from the summary and read back only the weights
around each lead. `compare` puts it together.
"""
