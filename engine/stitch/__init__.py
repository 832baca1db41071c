"""Stitching: making every forward tensor that a backward graph asks for obtainable."""
