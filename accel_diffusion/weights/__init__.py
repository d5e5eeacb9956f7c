"""Checkpoints, adapters, and the map from their parameters to engine tensors."""
