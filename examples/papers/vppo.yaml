# Put it on top of any config: easyr1 train config=mine.yaml config=examples/papers/vppo.yaml
# The authors train it on top of DAPO.
algorithm:
  plugin: vppo.py:Vppo
  plugin_kwargs:
    top_share: 0.4
    least_scale: 0.9
    entropy_penalty: 0.06 # the authors use 0.12 for their 8B model
