"""Drop-in PyTorch layers for crop disease and weed imagery."""
