"""`phantomgrad run`: start a real `python`, and watch every process that it leads to.

`launch` is the parent, which never imports torch. Each child finds `site/sitecustomize.py` on its
path, `join`s once it imports torch, and leaves its report in the `spool` for the parent to merge.
"""
