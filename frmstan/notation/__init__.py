"""A model in mathematical notation: its statements, and their rendering as text and as LaTeX."""
