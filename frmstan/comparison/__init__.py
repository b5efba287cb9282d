"""Model assessment: cross-validation, predictive checks and Bayes factors."""
