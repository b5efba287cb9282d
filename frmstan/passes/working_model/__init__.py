"""A Gaussian approximation of the posterior, by penalized iteratively reweighted least squares."""
