"""Parameters that a family adds: thresholds, baseline hazards and mixing proportions."""
