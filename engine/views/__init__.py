"""Pictures of a forward graph and its backward graph."""
