"""Where a step's groups come from: draw rows (`sampler.py`), `generate.py`, `score.py` and `keep.py`.

`runner.py` runs the middle two, overlapped. The other modules replace a part for an agent, for partial rollouts, for
engines with GPUs of their own, or for rows that hold their own responses.
"""
