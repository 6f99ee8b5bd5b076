"""Memory and time of any PyTorch step."""
