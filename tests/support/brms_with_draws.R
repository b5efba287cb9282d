# Builds a brmsfit from external draws, so that brms's methods run without a C++ compiler.
#
#   source("tests/support/brms_with_draws.R")
#   fit <- brms_with_draws(y ~ x + (1 | g), data, read_draws("draws.csv"), chains = 2, family = poisson())

suppressMessages(library(brms))

# brms reads only these slots of rstan's class, so rstan itself is never loaded.
setClass("stanfit", representation(sim = "list", stan_args = "list"))
registerS3method("dimnames", "stanfit", function(x) list(parameters = x@sim$fnames_oi))
get_nuts_params <- function(object, ...) data.frame(Parameter = "divergent__", Value = 0)
registerS3method("nuts_params", "stanfit", get_nuts_params, envir = asNamespace("bayesplot"))

# Read a table with one row per draw, ordered by chain, as `post.as_draws().to_csv(path, index=False)` writes it.
read_draws <- function(path) read.csv(path, check.names = FALSE)

# Return a brmsfit that holds `draws`, whose columns have brms's variable names. `...` is passed to brm().
brms_with_draws <- function(formula, data, draws, chains = 1, ...) {
  fit <- brm(formula, data, ..., empty = TRUE)
  draws <- as.data.frame(draws, check.names = FALSE)
  if (is.null(draws$lp__)) draws$lp__ <- 0
  draw_count <- nrow(draws) / chains
  samples <- lapply(seq_len(chains), function(chain) {
    as.list(draws[(chain - 1) * draw_count + seq_len(draw_count), , drop = FALSE])
  })
  scalar_dims <- setNames(rep(list(integer(0)), ncol(draws)), names(draws))
  simulation <- list(
    samples = samples, chains = chains, iter = draw_count, warmup = 0, thin = 1,
    n_save = rep(draw_count, chains), warmup2 = rep(0, chains), permutation = rep(list(seq_len(draw_count)), chains),
    pars_oi = names(draws), dims_oi = scalar_dims, fnames_oi = names(draws), n_flatnames = ncol(draws)
  )
  stan_args <- rep(list(list(method = "sampling", algorithm = "NUTS")), chains)
  fit$fit <- new("stanfit", sim = simulation, stan_args = stan_args)
  fit
}
