"""The names and comments of the Stan functions that hold the algebra of the passes."""

from frmstan.ir.expr import FunctionScope
from frmstan.ir.model import Density, Response

# The two ways to compute a marginal likelihood, for `make_marginal_scope`.
REDUCED_METHOD = (
    "A QR decomposition has reduced each level's rows to one residual per effect, with covariance "
    "sigma^2 I + R covariance R', and to variation within levels, with sd sigma."
)
MODE_METHOD = (
    "It is the joint density at the effects' conditional mode, times the determinant of their conditional scale."
)


def make_centering_scope(suffix: str, section: str, result_name: str = "effects") -> FunctionScope:
    """Return the scope of a partial centering in `section`, whose variables end in `suffix`."""
    comment = (
        "Partial centering: maps the sampled values to coefficients S u, where S S' is their prior covariance and "
        "u ~ std_normal(). With C C' = I + S' information S, u = C'^-1 (C^-1 S' score + sampled values). This is a "
        "bijection for any information and score, which affect only the speed. The last result is the log prior "
        "density with the log-Jacobian."
    )
    summary = "normal prior, with the Jacobian of the partial centering"
    return FunctionScope(
        "partially_center", comment, summary=summary, suffix=suffix, section=section, result_name=result_name
    )


def make_conditional_scope(suffix: str, section: str) -> FunctionScope:
    """Return the scope of the conditional distribution of marginalized effects, whose variables end in `suffix`."""
    comment = (
        "The distribution of each level's standardized effects, given the data and the other parameters. Its "
        "precision is C C', where C is chol_precision, and its mean is C'^-1 whitened_mean."
    )
    return FunctionScope("condition_effects", comment, suffix=suffix, section=section, result_name="conditional")


def make_draw_scope(subject: str, suffix: str) -> FunctionScope:
    """Return the scope that draws the marginalized `subject`, such as "effects", whose variables end in `suffix`."""
    comment = (
        f"Draws the {subject} that the model block integrates out from their normal distribution given the data and "
        "the other parameters."
    )
    return FunctionScope(f"draw_{subject}", comment, suffix=suffix)


def make_marginal_scope(response: Response, subject: str, method: str, suffix: str = "") -> FunctionScope:
    """Return the scope of the likelihood of `response` with `subject` integrated out. `method` says how."""
    comment = f"Adds the normal log likelihood with normal effects integrated out, up to a constant. {method}"
    return FunctionScope(
        "marginal_likelihood",
        comment,
        summary=f"{summarize_likelihood(response)}, with {subject} integrated out",
        suffix=suffix,
    )


def make_likelihood_scope(response: Response, method: str, previous: tuple[Density, ...] = ()) -> FunctionScope:
    """Return the scope of the likelihood of `response`, after a rewrite that the sentence `method` describes.

    If an earlier pass has left the `previous` densities in a scope, its comment is extended.
    """
    family = "mixture" if response.is_mixture else response.family
    default = FunctionScope(
        f"{family}_likelihood",
        f"Adds the {family} log likelihood, up to a constant.",
        summary=summarize_likelihood(response),
    )
    scope = next((density.scope for density in previous if density.scope), default)
    return FunctionScope(scope.name, f"{scope.comment} {method}", summary=scope.summary, suffix=scope.suffix)


def summarize_likelihood(response: Response) -> str:
    """Return a comment for the statement that adds the likelihood of `response`."""
    return f"{response.family} likelihood of {response.name}"


def make_softplus_scopes(subject: str, description: str, suffix: str) -> tuple[FunctionScope, FunctionScope]:
    """Return the scopes of the softplus transform to `subject`, described by `description`, and of its Jacobian."""
    name, jacobian_comment = f"softplus_{subject}", f"Adds the log-Jacobian of softplus_{subject}."
    return (
        FunctionScope(name, f"Maps unconstrained raw values to {description}.", suffix=suffix, is_inexpensive=True),
        FunctionScope(f"{name}_jacobian", jacobian_comment, suffix=suffix, is_inexpensive=True),
    )
