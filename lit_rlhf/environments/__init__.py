"""Episodes of several turns, with tools and environments."""

from lit_rlhf.environments.arithmetic import CalculatorEnvironment, calculator

__all__ = ["CalculatorEnvironment", "calculator"]
