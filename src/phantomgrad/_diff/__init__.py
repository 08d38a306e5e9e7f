"""Checkpoint forensics: what training did to the weights, from the files alone.

`checkpoint` opens a checkpoint, with `layouts` to choose its files and `formats` to read them.
`lora` merges an adapter, `pairing` matches tensors, and `survey` streams each pair once into a
small summary. The rules pick suspect places from the summary, and read back only the weights
around them. `tokens` finds the rows that the training data looks up. `compare` puts it together.
"""
