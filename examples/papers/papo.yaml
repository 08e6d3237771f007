# Put it on top of any config: easyr1 train config=mine.yaml config=examples/papers/papo.yaml
# The authors train it with algorithm.kl_coef=0.01, or on top of DAPO.
algorithm:
  plugin: papo.py:Papo
  plugin_kwargs:
    gamma: 0.02
    eta: 0.0 # the authors use 0.05 for their 7B model
    mask_share: 0.6
