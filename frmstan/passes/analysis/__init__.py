"""Read-only analyses of the IR, and the expression builders that several passes share."""
