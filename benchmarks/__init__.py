"""Speed, memory and numerical error, measured beside the peers."""
