"""`Model`, the public interface of the compiler."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from typing import TYPE_CHECKING, Any

import pandas as pd

from frmstan.api.equivalent_names import EquivalentNames
from frmstan.binding.bind import bind_model
from frmstan.binding.bound_model import BoundModel
from frmstan.binding.rebind import replace_data, restore_model
from frmstan.binding.spec import ModelSpecification
from frmstan.codegen.compile import compile_model, generate_program
from frmstan.codegen.explain import ReprString, describe_compilation
from frmstan.codegen.program import Program
from frmstan.data.data2 import build_state_from_data2, get_data2_matrices
from frmstan.data.formulaic_coding import resolve_formulaic_coding
from frmstan.data.model_frame import ModelFrame
from frmstan.data.table import Table
from frmstan.data.transform_state import TransformState
from frmstan.errors import MissingColumnError, emit_warning
from frmstan.families.family import Family
from frmstan.formula.from_formulaic import FormulaSource
from frmstan.formula.model_formula import Formula, MultivariateFormula
from frmstan.ir.model import ModelIR
from frmstan.notation.equation import Equation, build_equation
from frmstan.passes.plan import ChoiceValue
from frmstan.priors.resolver import UnmatchedPriorError
from frmstan.priors.table import build_default_prior_table, build_resolved_prior_table
from frmstan.terms.smooth.knots import get_or_store_knots, parse_user_knots
from frmstan.terms.term_kind import PredictorBuilder
from frmstan.user_code.program_source import ProgramSource
from frmstan.validation import validate_integer, validate_method_keywords

if TYPE_CHECKING:
    from frmstan.api.ml_fit import MLFit
    from frmstan.api.posterior import Posterior
    from frmstan.api.simulation.calibration_result import Calibration
    from frmstan.api.simulation.simulate import Simulations
    from frmstan.draws.container import Draws
    from frmstan.sampling.arguments import SampleArguments


@validate_method_keywords
class Model(EquivalentNames):
    """A regression model in brms's formula syntax, bound to its data.

    Fit it with `sample` (MCMC) or `mle` (maximum likelihood). A model is immutable: `update` returns a changed copy.

    - `formula`: a string such as "y ~ x + (1 | g); sigma ~ x", a result of `bf` or `mvbf`, or a `formulaic.Formula`.
    - `data`: a pandas or polars DataFrame, an Arrow table, a dict of columns, or a result of `read_data`.
    - `family`: a family in brms's syntax, such as "binomial(link = 'probit')", or one from `frmstan.families`. The
      default is gaussian.
    - `prior`: a result of `set_prior`, several of those, a string in brms's syntax, or "flat". Other parameters get
      brms's default priors, which `get_prior` lists.
    - `data2`: matrices by name, such as the covariance matrix A in "(1 | gr(g, cov = A))".
    - `stanvars`: data and Stan code to add to the program: a result of `stanvar`, or a sum or list of those.
    - `knots`: the knots of smooth terms, by variable name.
    - `contrasts`: the contrast coding of factors, by column name.
    - `sample_prior`: "yes" adds prior draws to a fit, and "only" omits the likelihood.
    - `reparameterize`: True selects the non-centered parameterization of random effects, False the centered one, and
      "auto" lets the optimizer choose.
    - `rewrite`: False disables the optimizer, and a dict such as `model.choices` fixes some of its choices.

    `reparameterize` and `rewrite` change the speed of sampling, but not the posterior.
    """

    def __init__(
        self,
        formula: FormulaSource | Formula | MultivariateFormula,
        data: object,
        family: str | Family | None = None,
        prior: object = None,
        *,
        data2: Mapping[str, object] | None = None,
        stanvars: object = None,
        knots: Mapping[str, Sequence[float]] | None = None,
        contrasts: Mapping[str, object] | None = None,
        sample_prior: str | bool = "no",
        reparameterize: str | bool = "auto",
        rewrite: bool | Mapping[str, ChoiceValue] = True,
    ) -> None:
        spec = ModelSpecification.from_arguments(
            formula, family, prior, contrasts, sample_prior, reparameterize, rewrite, stanvars
        )
        transform_state = build_state_from_data2(data2)
        get_or_store_knots(transform_state, parse_user_knots(knots))
        table = Table.from_data(data)
        spec = replace(spec, formula=resolve_formulaic_coding(spec.formula, table))
        self.bound_model = bind_model(spec, table, transform_state)
        if isinstance(rewrite, Mapping):
            self._program  # noqa: B018 - compile now, so that an invalid choice raises in the constructor

    @classmethod
    def restore(cls, spec: ModelSpecification, table: Table, transform_state: TransformState) -> "Model":
        """Rebuild a model from its `specification`, `frame.table` and `frame.transform_state`.

        Factor levels, centering constants and spline bases are taken from `transform_state`, and are not recomputed.
        """
        return wrap_model(restore_model(spec, table, transform_state))

    def __reduce__(self) -> tuple[Any, ...]:
        return Model.restore, (self.specification, self.frame.table, self.frame.transform_state)

    def __repr__(self) -> str:
        return f"Model({self.formula.text!r}, family={self.family.name!r}, nobs={self.nobs})"

    @property
    def specification(self) -> ModelSpecification:
        """The validated arguments of the constructor, except for `data`, `data2` and `knots`."""
        return self.bound_model.specification

    @property
    def formula(self) -> Formula | MultivariateFormula:
        """The parsed formula, including the formulas for distributional and non-linear parameters."""
        return self.specification.formula

    @property
    def family(self) -> Family:
        """The response distribution and its link functions."""
        return self.specification.family

    @property
    def ir(self) -> ModelIR:
        """The compiler's intermediate representation of the model, before optimization."""
        return self.bound_model.ir

    @property
    def sites(self) -> tuple[PredictorBuilder, ...]:
        """The builder of each linear predictor, which holds that predictor's terms."""
        submodels = self.bound_model.submodels.values()
        return tuple(builder for submodel in submodels for builder in submodel.predictor_builders)

    @property
    def frame(self) -> ModelFrame:
        """The model frame: the training data, and the factor levels, constants and bases computed from them."""
        return self.bound_model.frame

    @property
    def nobs(self) -> int:
        """The number of observations, after dropping rows with missing values."""
        return self.frame.row_count

    @property
    def data(self) -> pd.DataFrame:
        """A copy of the rows and columns that the model uses, with the original row labels."""
        return self.frame.data.copy().set_axis(self.frame.index)

    @cached_property
    def _program(self) -> Program:
        return compile_model(self.bound_model)

    def _get_program(self, threads: int) -> Program:
        """Return the compiled program for `threads` threads per chain."""
        if validate_integer("threads", threads, 1) == 1:
            return self._program
        return generate_program(self.bound_model, self._program.plan, int(threads))

    def stancode(self, threads: int = 1) -> str:
        """Return the Stan program that `sample` runs with `threads` threads per chain."""
        return self._get_program(threads).code

    def standata(self, threads: int = 1) -> dict[str, Any]:
        """Return the data for `stancode(threads)`, as a dict of numbers and NumPy arrays."""
        return self._get_program(threads).build_data()

    def write_standata(self, path: str | PathLike[str], threads: int = 1) -> None:
        """Write `standata(threads)` to the file `path`, as the JSON that CmdStan reads. No digits are lost."""
        from frmstan.engines.stan_json import to_stan_json
        from frmstan.file_utils import replace_atomically
        from frmstan.storage.archive import validate_path

        with replace_atomically(validate_path(path)) as temporary_path:
            temporary_path.write_text(to_stan_json(self.standata(threads)), encoding="utf-8")

    @property
    def choices(self) -> dict[str, ChoiceValue]:
        """The optimizer's choices. Pass them as `rewrite` to get the same Stan program for other data."""
        return {decision.key: decision.value for decision in self._program.plan.decisions}

    def equation(self) -> Equation:
        """Return the model in mathematical notation: its likelihood, predictors, group effects and priors.

        The result prints as text and renders in a notebook. Its attribute `latex` is the source for a paper.
        """
        return build_equation(self.bound_model)

    def explain(self) -> str:
        """Return a description of the default priors, the optimizer's rewrites and the mode search."""
        from frmstan.sampling.explain import describe_mode_search

        plan = self._program.plan
        return ReprString("\n".join([*describe_compilation(self.bound_model, plan), "", *describe_mode_search(plan)]))

    def get_prior(self, route: str = "sample") -> pd.DataFrame:
        """Return a table of every parameter class, group and coefficient that takes a prior, with its default.

        `route` is "sample" for the defaults of `sample`, or "fit" for those of `mle`, which are all flat.
        """
        return build_default_prior_table(self.bound_model.prior_resolver, route)

    def prior_summary(self) -> pd.DataFrame:
        """Return a table of the priors in use, both user-specified and default."""
        return build_resolved_prior_table(self.bound_model.prior_resolver)

    def update(self, **changes: Any) -> "Model":
        """Return a copy of the model, with the arguments of `Model` in `changes` replaced.

        In `formula`, a dot stands for that side of the previous formula, as in ". ~ . + z". A model stores only the
        columns that it uses, so pass `data` too if you add a column. Priors for parameters that a new formula or family
        lacks are dropped, with a warning.
        """
        transform_state = self.frame.transform_state
        current_arguments = {
            "data": self.frame.table,
            "data2": get_data2_matrices(transform_state),
            "knots": get_or_store_knots(transform_state),
        }
        arguments: dict[str, Any] = current_arguments | self.specification.merge_arguments(changes)
        try:
            return Model(**arguments)
        except UnmatchedPriorError as error:
            # A new formula or family removes parameters on purpose, whereas new data that do so may be a mistake.
            if "prior" in changes or not {"formula", "family"} & set(changes):
                raise
            priors = self.specification.priors
            dropped = "; ".join(sorted(map(str, error.prior_keys)))
            emit_warning(f"Dropped the priors for parameters that the model no longer has: {dropped}.")
            remaining_priors = tuple(prior for prior in priors.items if prior.prior_key not in error.prior_keys)
            arguments["prior"] = replace(priors, items=remaining_priors)
            return Model(**arguments)
        except MissingColumnError as error:
            if "data" in changes:
                raise
            raise MissingColumnError(
                f"A model stores only the columns that it uses, so pass data= too. {error}"
            ) from None

    def refitted_to(self, data: object) -> "Model":
        """Return a copy of the model for other `data`, without sampling.

        Unlike `update(data=...)`, it keeps this model's factor levels, centering constants, spline bases and default
        priors, so each parameter has the same meaning in both models.
        """
        return wrap_model(replace_data(self.bound_model, data))

    def with_ir(self, ir: ModelIR) -> "Model":
        """Return a copy of the model with the intermediate representation `ir`.

        `ir` has the same variables under another density or parameterization, such as the likelihood without priors.
        """
        return wrap_model(replace(self.bound_model, ir=ir))

    def from_draws(self, frame: object, bases: Mapping[str, Any] | str | None = None) -> "Posterior":
        """Create a `Posterior` from external draws.

        `frame` is a table with one row per draw and one column per variable, under brms's names or those of
        `stancode()`, or a `DataTree` such as that of `Posterior.to_arviz`. `bases` identifies the basis of the
        coefficients of smooths, if the table does not record it: "own" for frmstan's basis, or brms's `standata()` as a
        dict.
        """
        from frmstan.api.posterior import wrap_draws
        from frmstan.editing.forms import ProgramForms
        from frmstan.editing.stan_names import convert_external_draws

        return wrap_draws(convert_external_draws(ProgramForms(self.bound_model, self._get_program), frame, bases), self)

    def from_cmdstan(self, fit: object, stan_file: str | PathLike[str] | None = None) -> "Posterior":
        """Create a `Posterior` from a CmdStan run of `stancode()`, or of an edited copy, on `standata()`.

        `fit` is a `CmdStanMCMC`, or its CSV files: a path, a list of paths, a directory or a glob pattern. `stan_file`
        is the program that ran, if it was edited. The run's `lp__` is verified, and a run on other data raises
        `FrmstanError`.
        """
        from frmstan.api.posterior import wrap_draws
        from frmstan.editing.external_run import import_run
        from frmstan.editing.forms import ProgramForms
        from frmstan.engines.cmdstan.run_files import read_run

        source = None if stan_file is None else ProgramSource.from_file(stan_file)
        forms = ProgramForms(self.bound_model, self._get_program, 2)  # every multithreaded program is the same
        post = wrap_draws(import_run(forms, read_run(fit), source), self)
        post.warn_of_trouble()
        return post

    def simulate(
        self, n: int | None = None, values: object = None, *, newdata: object = None, seed: int | None = None
    ) -> "Simulations":
        """Return a list of `n` data sets, each with a newly simulated response.

        - `values`: the parameter values, as a dict keyed by variable name, a table with one row per data set, or a
          `Posterior`. Normal random effects that it omits are drawn anew for each data set. By default, the parameters
          are drawn from the priors, which must be proper.
        - `n`: by default, the number of sets of `values`, or 1 for the priors.
        - `newdata`: rows to simulate instead of the training data. They may contain new groups.
        - `seed`: makes the simulation reproducible.

        The list's attribute `truth` has the parameter values that generated each data set.
        """
        from frmstan.api.simulation.simulate import Simulations

        return Simulations(self, n, values, newdata, seed)

    def calibrate(
        self,
        n: int = 200,
        *,
        variable: str | Sequence[str] | None = None,
        regex: bool = False,
        seed: int | None = None,
        **sampler_arguments: Any,
    ) -> "Calibration":
        """Run simulation-based calibration: fit `n` data sets from the prior, and test that the ranks are uniform.

        The rank of each true value among the posterior draws is computed for the variables in the summary, the first
        and last of each set of latent values, and the log likelihood. `variable` selects other variables, by name or,
        with `regex=True`, by regular expression. `seed` makes the result reproducible.

        Other arguments are passed to `sample`, with a default of 2 chains of 500 draws. With `executor`, each fit is
        one task.
        """
        from frmstan.api.simulation.calibration import run_calibration

        return run_calibration(self, n, variable, regex, seed, sampler_arguments)

    def mle(self, prior: object = None) -> "MLFit":
        """Fit the model by maximum likelihood, and return an `MLFit`.

        Random effects, smooths and Gaussian processes are integrated out by the Laplace approximation. Of the model's
        priors, only bounds and constants apply. `prior` takes the same values as in `Model`, and gives a maximum a
        posteriori (MAP) estimate.
        """
        from frmstan.api.ml_fit import MLFit

        return MLFit.of(self, prior)

    def sample(
        self,
        chains: int = 4,
        draws: int = 1000,
        warmup: int | None = None,
        seed: int | None = None,
        backend: str | None = None,
        cores: int | None = None,
        *,
        cmdstan: str | None = None,
        adapt_delta: float | None = None,
        max_treedepth: int = 10,
        thin: int = 1,
        init: Any = None,
        init_jitter: float = 0,
        algorithm: str = "sampling",
        threads: int = 1,
        executor: object = None,
        progress: bool = True,
        file: str | PathLike[str] | None = None,
        stan_file: str | PathLike[str] | ProgramSource | None = None,
        **unknown: Any,
    ) -> "Posterior":
        """Sample from the posterior with Stan's No-U-Turn Sampler (NUTS), and return a `Posterior`.

        By default, short exploratory chains first search for the posterior's modes, and the result contains draws from
        each mode in proportion to its mass. With at least the default `chains` and `draws`, the chains run longer and
        are thinned until R-hat and the effective sample size are acceptable. Any remaining problem gives a warning.

        - `chains`, `draws`: the number of chains, and the number of draws per chain after warm-up and thinning.
        - `warmup`: a number of iterations of Stan's own adaptation. By default, the chains warm up together until they
          agree, which usually takes far fewer iterations.
        - `seed`: makes the draws reproducible on the same engine, version and machine.
        - `backend`: "auto", "cmdstan" or "stanli". `cmdstan` pins the CmdStan version. Both default to the settings in
          the environment variables or in pyproject.toml.
        - `cores`: the number of chains that run at once. `threads`: the number of threads for the likelihood within
          each chain.
        - `adapt_delta`: the target acceptance rate. By default it is 0.8, and sampling is repeated once with 0.98 after
          divergent transitions.
        - `max_treedepth`: the maximum tree depth of NUTS. `thin`: keeps one draw in this many iterations.
        - `init`: "random" or a radius, for the uniform initial values of the mode search; or initial values by variable
          name, in one dict or one per chain. Initial values by name disable the mode search.
        - `init_jitter`: the sd of the normal noise that is added to those values in all chains except the first.
        - `algorithm`: "sampling" for NUTS; or "pathfinder", "laplace", "meanfield" or "fullrank" for approximate draws
          from CmdStan.
        - `executor`: a `concurrent.futures.Executor` or a Dask client, which runs each chain as a task. It does not
          change the draws.
        - `progress`: False disables the progress display and the report on default priors.
        - `file`: a path at which the fit is cached. The saved fit is loaded if its model, data and settings match, and
          is otherwise sampled again and replaced.
        - `stan_file`: the path of an edited copy of `stancode()`, which runs instead of it, with Stan's own warm-up. A
          result that the edit invalidates raises `FrmstanError`.
        """
        from frmstan.api.posterior import wrap_draws
        from frmstan.sampling.arguments import SampleArguments
        from frmstan.storage.fit_cache import sample_with_cache

        arguments = SampleArguments.from_call(
            chains,
            draws,
            warmup,
            seed,
            backend,
            cores,
            cmdstan=cmdstan,
            adapt_delta=adapt_delta,
            max_treedepth=max_treedepth,
            thin=thin,
            init=init,
            init_jitter=init_jitter,
            algorithm=algorithm,
            threads=threads,
            executor=executor,
            progress=progress,
            file=file,
            **unknown,
        )
        if stan_file is None:
            result = sample_with_cache(self.bound_model, arguments, self._sample_draws)
        else:
            from frmstan.editing.forms import ProgramForms
            from frmstan.editing.sample import sample_source

            source = ProgramSource.from_file(stan_file)
            forms = ProgramForms(self.bound_model, self._get_program, validate_integer("threads", threads, 1))
            result = sample_with_cache(self.bound_model, arguments, partial(sample_source, forms, source), source.text)
        post = wrap_draws(result, self)
        post.warn_of_trouble()
        return post

    def _sample_draws(self, arguments: "SampleArguments") -> "Draws":
        """Sample the model with `arguments`, bypassing the `file` cache."""
        from frmstan.sampling.sample import sample_model

        return sample_model(self.bound_model, arguments, self._get_program)


def wrap_model(bound_model: BoundModel) -> Model:
    """Return the public `Model` for `bound_model`, without binding it again."""
    model = Model.__new__(Model)
    model.bound_model = bound_model
    return model
