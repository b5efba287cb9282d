"""Passes that reparameterize the model to improve the geometry of the posterior."""
