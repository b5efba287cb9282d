"""Group-level (random) effects."""

from frmstan.terms.group.term import GROUP_TERM_KIND

TERM_KINDS = (GROUP_TERM_KIND,)
