"""`laplace` and `influence` beside laplace-torch and kronfluence."""
