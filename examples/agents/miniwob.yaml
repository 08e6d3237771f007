# SmolLM2-135M clicks buttons on MiniWoB++ pages that it reads as text. Sized for a CPU.
# Needs `pip install ".[miniwob]"` and Chromium. See docs/environments.md.
data:
  train_files: examples/agents/miniwob/train.jsonl
  val_files: examples/agents/miniwob/val.jsonl
  max_prompt_length: 256
  max_response_length: 8 # per turn
  rollout_batch_size: 4

algorithm:
  adv_estimator: multi_step_grpo
  disable_kl: true
  multi_step:
    invalid_action_penalty: 0.1

worker:
  agent:
    environment: environments/mini_wob.py:MiniWob
    kwargs: {observe: text}
    history: 0
    max_turns: 2
    max_timeout: 600
    runner_per_model: 1 # each runner starts a browser
  actor:
    global_batch_size: 4
    model:
      model_path: HuggingFaceTB/SmolLM2-135M-Instruct
      enable_gradient_checkpointing: false
    optim:
      lr: 1.0e-5
  rollout:
    n: 8
    temperature: 1.0
    val_override_config: {n: 1}

trainer:
  max_steps: 20
  experiment_name: miniwob
  val_freq: 10
  save_limit: 1
