"""The model file that the command-line tests share."""

FORMULA = "Reaction ~ Days + (1 | Subject)"
MODEL_TOML = f'formula = "{FORMULA}"\ndata = "../sleep.csv"\n'
