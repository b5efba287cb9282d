"""The search for posterior modes, and the estimation of their mass."""
