"""Formula terms. Each kind of term is one module or subpackage, which exports its declarations in `TERM_KINDS`."""
