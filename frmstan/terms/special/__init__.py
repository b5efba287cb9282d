"""Terms with estimated predictors: `mo()`, `me()` and `mi()`."""

from frmstan.terms.special.term import SPECIAL_TERM_KIND

TERM_KINDS = (SPECIAL_TERM_KIND,)
