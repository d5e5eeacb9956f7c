"""Trains and judges the demo model. Run as `python -m training.train_demo`."""
