"""The Stan code and data that a user adds to a model with `stanvar`."""
