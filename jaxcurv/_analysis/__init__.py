"""What curvature says of a trained model: its uncertainty, and which examples shaped it."""
