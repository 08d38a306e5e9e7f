"""Universal machines: their text formats, plain interpreters, and rules for `Machine`."""
