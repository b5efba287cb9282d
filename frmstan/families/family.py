"""The `Family` class: the parameters, support, distribution and options of a response family."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from frmstan.errors import FrmstanError, format_names, format_suggestion
from frmstan.families.dpars import Dpar
from frmstan.families.support import Support
from frmstan.formula.deparse import quote_string

CDF_ADDITIONS = ("cens", "trunc")  # the addition terms that require a CDF
# The locations of point masses, keyed by a substring of the family's name.
_POINT_MASSES = {
    "zero_inflated": (0,),
    "hurdle": (0,),
    "tweedie": (0,),
    "zero_one_inflated": (0, 1),
    "xbeta": (0, 1),
    "ordbeta": (0, 1),
}


@dataclass(frozen=True, repr=False)
class Family:
    """A response family. Calling it returns a copy with other links or options."""

    name: str
    dpars: tuple[Dpar, ...]  # mu first
    support: Support
    # Takes the dpars, the data of addition terms and the extra parameters as keyword arguments.
    distribution_factory: Callable[..., Any]
    _: KW_ONLY
    mean_description: str = "mu"  # the expected response, in words or as a formula
    required_additions: tuple[str, ...] = ()  # mandatory addition terms, such as trials
    optional_additions: tuple[str, ...] = CDF_ADDITIONS  # other supported addition terms, besides weights
    extra_parameters: tuple[str, ...] = ()  # non-scalar parameters, such as thresholds
    # The valid values of each option, or () if the option accepts any category label.
    option_choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    option_values: Mapping[str, str] = field(default_factory=dict, hash=False)
    prior_link: str = ""  # if set, overrides the link applied to the response to compute default priors
    r_default_link: str = ""  # the default link of R's function of this name, if it differs from brms's
    aliases: tuple[str, ...] = ()
    custom_arguments: tuple[str, ...] = ()  # for a custom family, the source text of its arguments
    has_stan_functions: bool = False  # whether `distribution_factory` takes a `FamilyContext` as `family_context_`
    components: tuple[Family, ...] = ()  # for a mixture, its component families

    def __call__(self, link: str | None = None, **arguments: str) -> Family:
        """Return a copy with `link` as the link of `mu`, and with `arguments` such as `link_sigma` or `threshold`."""
        if self.components:
            raise FrmstanError(
                "A mixture takes its links from its components. Set them there, and call mixture() again."
            )
        dpars, option_values = {_get_link_argument_name(dpar): dpar for dpar in self.dpars}, dict(self.option_values)
        for argument, value in (({"link": link} if link is not None else {}) | arguments).items():
            if argument in self.option_choices:
                option_values[argument] = self._validate_option(argument, str(value))
                continue
            if argument not in dpars:
                suggestion = format_suggestion(argument, (*dpars, *self.option_choices))
                raise FrmstanError(f"The {self.name} family has no argument '{argument}'. {suggestion}")
            valid_links = dpars[argument].links
            if value not in valid_links:
                raise FrmstanError(
                    f"'{value}' is not a link for {dpars[argument].name} of the {self.name} family. "
                    f"Choose from {format_names(valid_links, len(valid_links))}."
                )
            dpars[argument] = replace(
                dpars[argument], links=(value, *(other for other in valid_links if other != value))
            )
        return replace(self, dpars=tuple(dpars.values()), option_values=option_values)

    def _validate_option(self, argument: str, value: str) -> str:
        """Return `value`, or raise `FrmstanError` if it is not a valid choice for the option `argument`."""
        if (choices := self.option_choices[argument]) and value not in choices:
            raise FrmstanError(
                f"The {self.name} family has no {argument} '{value}'. {format_suggestion(value, choices)}"
            )
        return value

    def get_option(self, name: str) -> str | None:
        """Return the value of the option `name`: the user's, else the first of its choices, else None."""
        return self.option_values.get(name, next(iter(self.option_choices.get(name, ())), None))

    @property
    def link(self) -> str:
        return self.dpars[0].link

    @property
    def point_masses(self) -> set[int]:
        """The values at which a continuous family has a point mass."""
        matches = (points for key, points in _POINT_MASSES.items() if key in self.name and not self.support.is_integer)
        return {point for points in matches for point in points}

    @property
    def text(self) -> str:
        """The call in brms's syntax that recreates the family, with every link and option explicit."""
        if self.components:
            component_texts = ", ".join(component.text for component in self.components)
            return f"mixture({component_texts}, order = '{self.get_option('order')}')"
        arguments = {_get_link_argument_name(dpar): dpar.link for dpar in self.dpars}
        arguments |= {name: value for name in self.option_choices if (value := self.get_option(name)) is not None}
        assignments = (f"{name} = " + quote_string(value, "'") for name, value in arguments.items())
        function_name = "custom_family" if self.custom_arguments else self.name
        return f"{function_name}({', '.join((*self.custom_arguments, *assignments))})"

    def __repr__(self) -> str:
        return self.text


def _get_link_argument_name(dpar: Dpar) -> str:
    """Return the name of the family argument that sets the link of `dpar`."""
    return "link" if dpar.name == "mu" else f"link_{dpar.name}"
