# ALFWorld with GRPO, at the settings of SDAR's published runs. For GPUs.
# Needs `pip install ".[alfworld]"`, `alfworld-download`, then `python scripts/make_alfworld_tables.py`.
# See docs/environments.md.
data:
  train_files: examples/agents/alfworld/tables/train.jsonl
  val_files: examples/agents/alfworld/tables/valid_seen.jsonl
  max_prompt_length: 3072 # SDAR's 2048, and two earlier replies, which its history leaves out
  max_response_length: 512 # per turn
  rollout_batch_size: 16

algorithm:
  adv_estimator: multi_step_grpo
  multi_step:
    baseline: turn
    invalid_action_penalty: 0.1
  use_kl_loss: true
  kl_penalty: low_var_kl
  kl_coef: 0.01
  entropy_coef: 0.001

worker:
  agent:
    environment: environments/alf_world.py:AlfWorld
    history: 2
    max_turns: 50
    max_timeout: 3600
    runner_per_model: 8 # a runner steps one game at a time
  actor:
    global_batch_size: 1 # a group has up to 400 turns, the nearest to SDAR's 256
    clip_ratio_low: 0.2
    clip_ratio_high: 0.2
    clip_ratio_dual: 3.0
    model:
      model_path: Qwen/Qwen2.5-3B-Instruct
    optim:
      lr: 1.0e-6
  rollout:
    n: 8
    temperature: 1.0
    val_override_config: {temperature: 0.4, n: 1}

trainer:
  max_steps: 150
  experiment_name: alfworld_grpo
  val_freq: 5
  save_freq: 10
  save_limit: 2
