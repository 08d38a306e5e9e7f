"""One module for each rule. Its docstring is the text of `phantomgrad explain`."""
