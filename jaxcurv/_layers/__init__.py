"""Find layers: how each parameter is used, and which block follows from that."""
