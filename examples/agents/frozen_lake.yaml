# SmolVLM2-256M crosses small frozen lakes that it sees as pictures. Sized for a CPU.
# Needs `pip install ".[frozenlake]"`. See docs/environments.md.
data:
  train_files: examples/agents/frozen_lake/train.jsonl
  val_files: examples/agents/frozen_lake/val.jsonl
  max_prompt_length: 256
  max_response_length: 4 # per turn
  rollout_batch_size: 3
  max_pixels: 262144 # one 512 x 512 tile per picture

algorithm:
  adv_estimator: multi_step_grpo
  disable_kl: true
  multi_step:
    invalid_action_penalty: 0.1

worker:
  agent:
    environment: environments/frozen_lake.py:FrozenLake
    history: 0 # the picture is the whole state
    max_turns: 8
    max_timeout: 900
    runner_per_model: 1
  actor:
    global_batch_size: 3
    model:
      model_path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
      freeze_vision_tower: true # so each picture goes through the tower once in the whole run
      enable_gradient_checkpointing: false
    optim:
      lr: 3.0e-6
  rollout:
    n: 8
    temperature: 1.0
    val_override_config: {n: 8}

trainer:
  max_steps: 10
  experiment_name: frozen_lake
  val_freq: 10
  save_limit: 1
