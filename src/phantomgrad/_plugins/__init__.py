"""phantomgrad inside other tools: pytest and IPython."""
