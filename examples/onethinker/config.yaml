# Every OneThinker task type in one table, at toy size. From the repository's root:
#   python -m easyr1.main config=examples/onethinker/config.yaml
# Two steps show that the parts fit together; they are too few to learn from.
data:
  train_files: examples/onethinker/train.jsonl  # made by scripts/make_onethinker_sample.py
  image_dir: examples/onethinker
  prompt_key: problem
  format_prompt: examples/format_prompt/onethinker.jinja
  min_pixels: 4096
  max_pixels: 262144
  video_fps: 1.0
  max_prompt_length: 1024
  max_response_length: 32
  rollout_batch_size: 6

algorithm:
  adv_estimator: ema_grpo
  disable_kl: true

worker:
  actor:
    global_batch_size: 6
    micro_batch_size_per_device_for_update: 1
    model:
      model_path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
      freeze_vision_tower: true
    optim:
      lr: 2.0e-6
  rollout:
    n: 4
  reward:
    reward_function: reward_functions/onethinker.py:compute_score

trainer:
  max_steps: 2
  experiment_name: onethinker
