"""Penalized splines: `s()` and `t2()`."""

from frmstan.terms.smooth.term import SMOOTH_TERM_KIND

TERM_KINDS = (SMOOTH_TERM_KIND,)
