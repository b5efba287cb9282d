"""The prediction that marginal means average, and the link whose inverse gives the response scale."""

from collections.abc import Sequence

from frmstan.errors import FrmstanError, format_names
from frmstan.estimates.estimates import INVERSE_LINKS
from frmstan.formula.syntax import Call, Name
from frmstan.ir.expr import Expr, get_concrete_shape
from frmstan.prediction import quantities
from frmstan.prediction.context import PredictionContext
from frmstan.prediction.tables import get_category_labels
from frmstan.validation import validate_choice

_RESPONSE_TRANSFORMS = ("log", "log2", "log10", "log1p", "sqrt")


class PredictionTarget:
    """The prediction of `dpar`, or of the responses of `context`, on `scale`.

    `exprs` has an expression for each response. The inverse of `link` applies to their averages, unless `is_trend`,
    in which case `exprs` include it. With several responses or categories, `output_labels` names them.
    """

    def __init__(self, context: PredictionContext, scale: str, dpar: str | None, is_trend: bool) -> None:
        validate_choice("scale", scale, ("linear", "response", "epred"))
        contexts = context.split_by_response()
        build_expr = quantities.build_mean_expr if scale == "epred" else quantities.build_linpred_expr
        self.exprs: list[Expr] = [build_expr(response_context, dpar) for response_context in contexts]
        parameter = context.nlpar or dpar
        self.is_mean = scale == "epred" and parameter is None
        self.output_name = "response" if len(contexts) > 1 else "category"
        self.output_labels = self._get_output_labels(context)
        links = {_find_link(response_context, dpar) for response_context in contexts} if scale != "epred" else {None}
        if scale == "response" and len(links) > 1:
            raise FrmstanError('The responses have different links. Select one with resp=, or use scale="epred".')
        link = links.pop() if len(links) == 1 else None
        self.link = None if is_trend else link
        self.is_link_scale = scale == "linear" and self.link is not None
        transform = _get_response_transform(contexts[0], dpar) if link else None
        response_name = transform.children[0] if transform else contexts[0].submodel.formula.response
        self.value_name = parameter or ("Response" if len(contexts) > 1 else str(response_name))
        self.notes: list[str] = []
        if self.is_mean and quantities.is_categorical(context):
            self.value_name = "Probability"
        elif scale == "response" and parameter is None:
            self._describe_response_scale(contexts)
        if is_trend and link and scale == "response":
            self.exprs = [INVERSE_LINKS[link](expr) for expr in self.exprs]
        elif is_trend and link:
            self.notes.append(f"The slopes are on the {link} scale.")

    def _get_output_labels(self, context: PredictionContext) -> Sequence[str]:
        """Return the labels of the responses of `context`, or of the columns of its prediction, if several."""
        shapes = [get_concrete_shape(expr)[1:] for expr in self.exprs]
        if len(shapes) > 1:
            if any(shapes):
                raise FrmstanError("A response has one value per category. Select one response with resp=.")
            return context.response_names
        response = context.response
        if shapes[0] and not self.is_mean and "mu" not in response.dpars:
            return [name for name in response.dpars if name.startswith("mu")]
        return get_category_labels(response, shapes[0][0]) if shapes[0] else ()

    def _describe_response_scale(self, contexts: Sequence[PredictionContext]) -> None:
        """Name the back-transformed `mu` of the responses in `contexts`, and note if it is not their expected value."""
        if any("mu" not in context.response.dpars for context in contexts):
            raise FrmstanError(
                'This family has several linear predictors, so it has no single inverse link. Use scale="epred", or '
                f"set dpar to one of {format_names(contexts[0].response.dpars)}."
            )
        if transform := _get_response_transform(contexts[0], None):
            self.notes.append(f"The means of {transform} are back-transformed.")
        elif not all(map(_is_mu_expected_response, contexts)):
            self.value_name = "mu"
            self.notes.append('The results are for the parameter mu, not for the expected response (scale="epred").')


def _is_mu_expected_response(context: PredictionContext) -> bool:
    """Return whether the parameter mu of `context` is its expected response, which some families do not define."""
    try:
        return context.response.distribution.mean() is context.response.dpars["mu"]
    except FrmstanError:
        return False


def _find_link(context: PredictionContext, dpar: str | None) -> str | None:
    """Return the link of `dpar` or mu in `context`, or the transformation of its response, or None for neither."""
    if transform := _get_response_transform(context, dpar):
        return transform.function
    name = dpar or "mu"
    link = context.response.links.get(name) if name in context.submodel.link_scale_predictors else None
    return link if context.nlpar is None and link != "identity" else None


def _get_response_transform(context: PredictionContext, dpar: str | None) -> Call | None:
    """Return the response of `context` if it is a call such as `log(y)`, and `dpar` is its mean without a link."""
    node, is_mu = context.submodel.formula.response, context.nlpar is None and dpar in (None, "mu")
    if not (is_mu and context.response.links.get("mu") == "identity" and isinstance(node, Call)):
        return None
    is_invertible = node.function in _RESPONSE_TRANSFORMS and [type(child) for child in node.children] == [Name]
    return node if is_invertible else None
