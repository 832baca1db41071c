"""How the Budgeted stitcher finds its plan."""
