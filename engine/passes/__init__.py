"""Changes to a compiled pair of graphs."""
