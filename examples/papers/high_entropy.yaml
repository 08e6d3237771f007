# Put it on top of any config: easyr1 train config=mine.yaml config=examples/papers/high_entropy.yaml
# The authors train it on top of DAPO.
algorithm:
  plugin: high_entropy.py:HighEntropy
  plugin_kwargs:
    top_share: 0.2
