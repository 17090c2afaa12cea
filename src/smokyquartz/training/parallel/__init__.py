"""Training on several devices, added to a plain model from outside."""
