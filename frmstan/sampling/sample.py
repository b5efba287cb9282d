"""Samples a bound model: selects the engine, runs the algorithm and returns the draws."""

from collections.abc import Callable

from frmstan.binding.bound_model import BoundModel
from frmstan.codegen.program import Program
from frmstan.draws.container import Draws
from frmstan.engines import select_engine
from frmstan.errors import print_notice
from frmstan.notation.equation import describe_response_coding
from frmstan.priors.table import describe_default_priors
from frmstan.sampling.arguments import NUTS_ALGORITHM, SampleArguments, SampleRequest
from frmstan.sampling.exact_fit import reject_exact_fits
from frmstan.sampling.executor import resolve_executor


def sample_model(model: BoundModel, arguments: SampleArguments, get_program: Callable[[int], Program]) -> Draws:
    """Sample `model` with `arguments`. `get_program` returns its program for a number of threads per chain."""
    request, executor = SampleRequest.from_arguments(arguments), resolve_executor(arguments.executor)
    options = request.options
    engine = select_engine(request.resolve_backend(arguments.backend), arguments.cmdstan, progress=options.progress)
    if options.progress and (
        lines := describe_response_coding(model.ir) + describe_default_priors(model.prior_resolver)
    ):
        print_notice("\n".join(lines))
    program = get_program(options.threads)
    if program.plan.is_optimized:
        reject_exact_fits(model.ir)
    request = request.resolve_threads(program)
    # Imported lazily: these modules load an engine, which a cached fit does not need.
    if request.algorithm == NUTS_ALGORITHM:
        from frmstan.sampling.nuts import run_nuts

        result, chain_count = run_nuts(program, engine, request, executor), options.chains
    else:
        from frmstan.sampling.approximate import run_approximation
        from frmstan.sampling.resample import resample_approximation

        result, chain_count = resample_approximation(request, *run_approximation(program, engine, request)), 1
    provenance = result.provenance | {"arguments": arguments.to_record()}
    return Draws(
        model,
        result.values,
        chain_count,
        result.stats,
        result.stan_code,
        provenance,
        sampler_convergence=result.convergence,
    )
