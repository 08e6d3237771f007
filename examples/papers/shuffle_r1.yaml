# Put it on top of any config: easyr1 train config=mine.yaml config=examples/papers/shuffle_r1.yaml
# The authors train it with worker.rollout.n=16 and algorithm.disable_kl=true.
algorithm:
  plugin: shuffle_r1.py:ShuffleR1
  plugin_kwargs:
    kept_share: 0.5
    draws: 8
