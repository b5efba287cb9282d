"""Compiles a bound model to a Stan program."""

from frmstan.binding.bound_model import BoundModel
from frmstan.codegen.explain import format_header
from frmstan.codegen.program import Program
from frmstan.notation.sections import build_sections
from frmstan.passes.pipeline import optimize_model
from frmstan.passes.plan import Plan


def compile_model(model: BoundModel, thread_count: int = 1) -> Program:
    """Optimize `model` as its specification asks, and return its program for `thread_count` threads per chain."""
    specification = model.specification
    plan = optimize_model(model.ir, specification.reparameterize, specification.rewrite)
    return generate_program(model, plan, thread_count)


def generate_program(model: BoundModel, plan: Plan, thread_count: int = 1) -> Program:
    """Return the program of `plan` for `thread_count` threads per chain. It opens with the equation of `model`."""
    return Program.from_plan(plan, format_header(model.specification, model.ir), thread_count, build_sections(model))
