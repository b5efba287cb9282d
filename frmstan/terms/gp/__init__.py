"""Gaussian processes: `gp()`."""

from frmstan.terms.gp.term import GP_TERM_KIND

TERM_KINDS = (GP_TERM_KIND,)
