# WebRL: three phases of SmolLM2-135M clicking buttons on MiniWoB++ pages. Sized for a CPU.
# Needs `pip install ".[miniwob]"` and Chromium. See docs/critic.md.
data:
  train_files: examples/agents/miniwob/train.jsonl
  val_files: examples/agents/miniwob/val.jsonl
  max_prompt_length: 256
  max_response_length: 8 # per turn
  rollout_batch_size: 16 # tasks per phase

algorithm:
  adv_estimator: webrl
  webrl:
    beta: 0.1
    proposer: proposers/seeds.py:propose
    replay_low: 0.2 # the paper's 0.5 assumes a model that was first fine-tuned on demonstrations

worker:
  agent:
    environment: environments/mini_wob.py:MiniWob
    history: 0
    max_turns: 1
    runner_per_model: 1 # each runner starts a browser
    episodes_per_runner: 16
  actor:
    global_batch_size: 4 # tasks per optimizer step, for the critic too
    model:
      model_path: HuggingFaceTB/SmolLM2-135M-Instruct # the critic starts from it too
      enable_gradient_checkpointing: false
    optim:
      lr: 1.0e-5
  critic:
    model:
      enable_gradient_checkpointing: false
    optim:
      lr: 3.0e-5
  rollout:
    n: 8
    val_override_config: {n: 2}

trainer:
  max_steps: 3 # phases
  experiment_name: webrl
  val_freq: 1
