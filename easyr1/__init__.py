"""A vision-language GRPO trainer. `train` is the whole Python API; every submodule is internal."""

__version__ = "0.1.0"
