"""Forward passes over `ops`. A network holds no tensors, only recipes for them."""
