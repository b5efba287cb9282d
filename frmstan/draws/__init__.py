"""The container of posterior draws, and its views."""
