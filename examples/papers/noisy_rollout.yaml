# Put it on top of any config: easyr1 train config=mine.yaml config=examples/papers/noisy_rollout.yaml
# The authors train it with worker.rollout.n=12 and algorithm.disable_kl=true.
algorithm:
  plugin: noisy_rollout.py:NoisyRollout
  plugin_kwargs:
    strength: 500
    midpoint: 40 # the step at which the noise has halved
