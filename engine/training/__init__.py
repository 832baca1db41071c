"""The training step: forward, loss, backward and update as one model."""
