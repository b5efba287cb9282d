"""Code generation: translates an optimizer plan to a Stan program and its data."""
