"""One file for each way in which a model uses a parameter."""
