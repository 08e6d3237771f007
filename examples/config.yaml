# SmolVLM2-256M learns to read handwritten digits, in about ten minutes on two CPU cores.
# docs/configuration.md lists every key. For GPU runs, start from gpu_base.yaml.
data:
  train_files: examples/digits/train.jsonl
  val_files: examples/digits/val.jsonl
  image_dir: examples/digits
  format_prompt: examples/format_prompt/digits.jinja
  max_prompt_length: 512
  max_response_length: 4
  rollout_batch_size: 4 # prompts per step
  max_pixels: 262144 # one 512 x 512 tile per image

algorithm:
  adv_estimator: grpo
  disable_kl: true

worker:
  actor:
    global_batch_size: 4 # prompts per optimizer step
    model:
      model_path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
      freeze_vision_tower: true # so each image goes through the tower once in the whole run
      enable_gradient_checkpointing: false # the model is small
    optim:
      lr: 3.0e-6
  rollout:
    n: 8 # responses per prompt
    temperature: 1.0
  reward:
    reward_function: reward_functions/digits.py:compute_score

trainer:
  max_steps: 30
  experiment_name: digits
  val_freq: 5
  val_generations_to_log: 4
  save_limit: 1
