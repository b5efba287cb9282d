"""The built-in families. The registry discovers every `Family` that a module of this package defines."""
