"""CmdStan's approximate inference algorithms: their command-line arguments and output formats."""

from dataclasses import dataclass

from frmstan.engines.options import SamplerOptions


@dataclass(frozen=True)
class ApproximationAlgorithm:
    """An algorithm as a sequence of CmdStan runs, one for each of `method_templates`. The last writes the draws."""

    display_name: str
    method_templates: tuple[str, ...]
    log_density_column: str = "log_p__"  # the model's log density
    log_approximation_column: str = "log_g__"  # the approximation's log density
    leading_row_count: int = 0  # output rows that precede the draws
    is_centered_at_mode: bool = False
    is_multi_path: bool = False
    needs_resampling: bool = False  # done by frmstan, which computes the importance weights for diagnostics anyway

    def build_argument_lists(self, options: SamplerOptions) -> list[list[str]]:
        """Return the command-line arguments of each CmdStan run for `options`."""
        path_ids = range(1, (options.chains if self.is_multi_path else 1) + 1)
        init = ",".join(f"init-{path_id}.json" for path_id in path_ids) if options.chain_inits else options.init_radius
        common_arguments = f"random seed={options.seed} num_threads={options.threads} data file=data.json init={init}"
        counts = {"paths": options.chains, "path_draws": options.draws, "total_draws": options.chains * options.draws}
        return [
            f"{common_arguments} method={template.format(**counts)} sig_figs=17".split()
            for template in self.method_templates
        ]


def _make_advi(display_name: str, variational_family: str) -> ApproximationAlgorithm:
    """Return ADVI with `variational_family`, "meanfield" or "fullrank", named `display_name` in messages."""
    # With Stan's default tolerance of 0.01, ADVI often stops long before convergence. Stan's adapted step size suits a
    # distant initial point: starting from the mode, it leaves an error of up to one posterior sd in the last iterate.
    settings = "grad_samples=10 tol_rel_obj=0.0003 eta=0.1 adapt engaged=0"
    method = f"variational algorithm={variational_family} {settings} output_samples={{total_draws}}"
    return ApproximationAlgorithm(display_name, (f"{method} output file=draws.csv",), leading_row_count=1)


APPROXIMATION_ALGORITHMS = {
    "pathfinder": ApproximationAlgorithm(
        "Pathfinder",
        ("pathfinder num_paths={paths} num_draws={path_draws} psis_resample=0 history_size=20 output file=draws.csv",),
        log_density_column="lp__",
        log_approximation_column="lp_approx__",
        is_multi_path=True,
        needs_resampling=True,
    ),
    "laplace": ApproximationAlgorithm(
        "the Laplace approximation",
        (
            "optimize jacobian=1 output file=mode.csv",
            "laplace jacobian=1 mode=mode.csv draws={total_draws} output file=draws.csv",
        ),
        log_approximation_column="log_q__",
        is_centered_at_mode=True,
    ),
    "meanfield": _make_advi("mean-field ADVI", "meanfield"),
    "fullrank": _make_advi("full-rank ADVI", "fullrank"),
}
