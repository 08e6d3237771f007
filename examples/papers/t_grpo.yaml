# Put it on top of any config: easyr1 train config=mine.yaml config=examples/papers/t_grpo.yaml
# The authors train it with worker.rollout.n=8 and algorithm.kl_coef=0.04.
algorithm:
  plugin: t_grpo.py:TGrpo
  plugin_kwargs:
    bonus: 0.3
    length_bonus: 0.2
