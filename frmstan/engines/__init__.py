"""The engines that run Stan programs. They take source code and data, return raw draws, and do not use the IR."""

from frmstan.engines.options import SamplerOptions
from frmstan.engines.protocol import Engine, RawDraws
from frmstan.engines.selection import select_engine

__all__ = ["Engine", "RawDraws", "SamplerOptions", "select_engine"]
