# The same model and task as config.yaml, on two-second clips of a moving digit.
data:
  train_files: examples/digits/video_train.jsonl
  val_files: examples/digits/video_val.jsonl
  image_dir: examples/digits
  format_prompt: examples/format_prompt/digits.jinja
  video_fps: 1
  max_prompt_length: 512
  max_response_length: 4
  rollout_batch_size: 4
  max_pixels: 262144

algorithm:
  adv_estimator: grpo
  disable_kl: true

worker:
  actor:
    global_batch_size: 4
    model:
      model_path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
      freeze_vision_tower: true
      enable_gradient_checkpointing: false
    optim:
      lr: 3.0e-6
  rollout:
    n: 8
  reward:
    reward_function: reward_functions/digits.py:compute_score

trainer:
  max_steps: 15
  experiment_name: digit_clips
  val_generations_to_log: 4
  save_limit: 1
