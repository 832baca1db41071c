"""Training with /train-step against training with PyTorch."""
