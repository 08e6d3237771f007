# Put it on top of any config: easyr1 train config=mine.yaml config=examples/papers/vision_sr1.yaml
# The authors train it with algorithm.kl_coef=0.01.
algorithm:
  plugin: vision_sr1.py:VisionSr1
  plugin_kwargs:
    weight: 1.0

data:
  system_prompt: >-
    Begin your reasoning with a description of the image between <description> and </description>. It must hold all
    that is needed to answer the question without the image.
