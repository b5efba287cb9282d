"""Tables for publication: ratios, probabilities of direction, ROPE, the ICC and fits side by side."""
