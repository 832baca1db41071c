"""The language that gradient rules are written in: values with arithmetic, and operators as functions."""
