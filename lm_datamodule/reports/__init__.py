"""What the model is fed, for people to read."""
