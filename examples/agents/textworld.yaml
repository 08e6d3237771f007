# Qwen2.5-1.5B plays two-room text adventures, in one growing chat. For one GPU.
# Needs `pip install ".[textworld]"`, then `python scripts/make_textworld.py`. See docs/environments.md.
data:
  train_files: examples/agents/textworld/train.jsonl
  val_files: examples/agents/textworld/val.jsonl
  max_prompt_length: 2048 # the whole chat
  max_response_length: 24 # per turn
  rollout_batch_size: 8

algorithm:
  adv_estimator: multi_step_grpo
  disable_kl: true
  multi_step:
    invalid_action_penalty: 0.1

worker:
  agent:
    environment: environments/text_world.py:TextWorld
    kwargs: {games_dir: examples/agents/textworld/games}
    history: null
    max_turns: 6
  actor:
    global_batch_size: 8
    model:
      model_path: Qwen/Qwen2.5-1.5B-Instruct
    optim:
      lr: 1.0e-6
  rollout:
    n: 8
    temperature: 1.0
    val_override_config: {n: 2}

trainer:
  max_steps: 40
  experiment_name: textworld
  val_freq: 10
  save_limit: 1
