"""The collections that become the IR, and the methods that add to them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from frmstan.ir.expr import Expr, Parameter
from frmstan.ir.model import Density, GroupBlock, ModelIR, PriorStatement, Response, Variable
from frmstan.ir.notation import Annotation, Notation


@dataclass
class _Collections:
    """The mutable state that shallow copies of an accumulator share."""

    parameters: list[Parameter] = field(default_factory=list)
    blocks: list[GroupBlock] = field(default_factory=list)
    densities: list[Density] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    inverse_transforms: dict[Parameter, Expr] = field(default_factory=dict)
    prior_statements: list[PriorStatement] = field(default_factory=list)
    annotations: dict[Expr, Annotation] = field(default_factory=dict)
    flat_priors: dict[Expr, bool] = field(default_factory=dict)


class ModelAccumulator:
    """The components of a model, in the order of their addition. Shallow copies share the collections."""

    def __init__(self) -> None:
        self._collections = _Collections()

    @property
    def first_parameter(self) -> Parameter | None:
        return next(iter(self._collections.parameters), None)

    def add_parameter(self, parameter: Parameter) -> None:
        """Declare `parameter`. The caller adds its density."""
        self._collections.parameters.append(parameter)

    def add_block(self, block: GroupBlock) -> None:
        """Add `block`, with its effects as a parameter and its density."""
        self.add_parameter(block.effects)
        self.add_density(block.density)
        self._collections.blocks.append(block)

    def add_density(self, density: Density) -> None:
        """Add `density` to the log joint density."""
        self._collections.densities.append(density)

    def add_variable(self, variable: Variable) -> None:
        """Report `variable` in the draws."""
        self._collections.variables.append(variable)

    def add_inverse_transform(self, parameter: Parameter, value: Expr) -> None:
        """Record that `value` computes the unreported `parameter` from reported variables."""
        self._collections.inverse_transforms[parameter] = value

    def add_prior_statement(self, statement: PriorStatement) -> None:
        """Add `statement`, from which prior draws are generated."""
        self._collections.prior_statements.append(statement)

    def annotate(
        self,
        expr: Expr,
        *statements: Notation,
        display: Notation | Expr | None = None,
        replaces: Iterable[Density] = (),
    ) -> None:
        """Set the notation of `expr` in the model's equation.

        It is printed as `display`, and defined by `statements`, which take the place of the densities in `replaces`.
        """
        self._collections.annotations[expr] = Annotation(statements, display, tuple(item.expr for item in replaces))

    @contextmanager
    def transform_densities(self, transform: Callable[[Density], Density]) -> Iterator[None]:
        """Apply `transform` to each density that is added inside the `with` block."""
        densities = self._collections.densities
        start = len(densities)
        yield
        densities[start:] = map(transform, densities[start:])

    def build_ir(self, responses: tuple[Response, ...]) -> ModelIR:
        """Return the model of `responses` with everything that was added."""
        collections = self._collections
        return ModelIR(
            responses,
            tuple(collections.parameters),
            tuple(collections.blocks),
            tuple(collections.densities),
            tuple(collections.variables),
            dict(collections.inverse_transforms),
            tuple(collections.prior_statements),
            annotations=dict(collections.annotations),
            flat_priors=dict(collections.flat_priors),
        )

    def _reset_collections(self) -> None:
        """Start empty collections, which earlier copies do not share."""
        self._collections = _Collections()
