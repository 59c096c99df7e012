"""What loading, saving and initializing all need to know of a PyTorch model and its ranks."""
