"""What the soak of each family shares, and each one's random operations and model."""
