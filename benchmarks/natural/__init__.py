"""The exact natural gradient and the Jacobian, each beside its peers in one run."""
