site_name: frmstan
site_description: brms-style regression formulas, compiled to fast Stan.
theme: readthedocs
exclude_docs: "*.py"
markdown_extensions:
  - toc:
      permalink: true
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Home: index.md
  - Getting started:
      - Tutorial: first-analysis.md
      - Recipes: recipes.md
      - Coming from brms: from-brms.md
      - Coming from lme4 and glmmTMB: from-lme4.md
      - Coming from Bambi: from-bambi.md
  - Model specification:
      - Formulas and data: formulas.md
      - Families: families.md
      - Priors: priors.md
      - Random effects: random-effects.md
      - Smooths and other special terms: special-terms.md
      - Autocorrelation: autocorrelation.md
      - The model as an equation: equation.md
      - Reading the Stan program: stan-code.md
      - Adding Stan code: extending-stan.md
      - Editing the Stan program: editing-stan.md
  - Model extensions:
      - Non-linear models: non-linear.md
      - Multivariate models: multivariate.md
      - Mixture models: mixtures.md
      - Missing values and measurement error: missing-values.md
  - Estimation:
      - Sampling and convergence: sampling.md
      - Maximum likelihood: maximum-likelihood.md
      - Batch fitting and clusters: batch-fitting.md
  - Results:
      - Posterior summaries: posterior.md
      - Predictions and marginal effects: prediction.md
      - Marginal means and contrasts: marginal-means.md
      - Reporting tables and tidy draws: tables.md
      - Survival analysis: survival.md
      - Figures: figures.md
      - Model checking and comparison: model-checking.md
      - Bayes factors: bayes-factors.md
  - Reproducibility and speed:
      - Saved fits: saved-fits.md
      - Engines and CmdStan versions: toolchain.md
      - The optimizer: optimizer.md
      - Benchmarks: benchmarks.md
  - Reference:
      - API: api.md
      - Command line: command-line.md
      - Differences from brms: differences.md
      - Architecture: architecture.md
