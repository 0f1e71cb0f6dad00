"""Tools that look at a graph or a derivative."""
