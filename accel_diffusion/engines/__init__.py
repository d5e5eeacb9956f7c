"""Engines: one contract, a folder a backend, and the builder that makes them."""
