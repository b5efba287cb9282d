"""Tables of estimates with their draws: marginal means, contrasts, averages and curves."""
