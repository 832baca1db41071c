"""What a model holds, and where its weights came from."""
