"""Maximum likelihood estimation, and MCMC samplers that start from the estimates."""
