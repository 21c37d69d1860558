"""From a loss function to a program whose parameters can be followed and tapped."""
