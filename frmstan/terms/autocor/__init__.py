"""Temporal and spatial correlation structures."""

from frmstan.terms.autocor.car import CAR_TERM_KIND
from frmstan.terms.autocor.term import RESIDUAL_TERM_KIND

TERM_KINDS = (CAR_TERM_KIND, RESIDUAL_TERM_KIND)
