"""OutsideWrites a forward and a backward pass, and writes them down as a tape."""
