"""Running graphs: the simulator, attached workers, and the numerical check of a gradient."""
