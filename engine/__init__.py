"""The gradient compiler. It knows nothing of HTTP."""
