"""The Laplace approximation and its sparse linear algebra."""
