"""The reverse sweep, over a graph and all the graphs that it calls."""
