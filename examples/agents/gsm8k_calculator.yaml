# Qwen3-8B solves GSM8K with a calculator tool, on 8 GPUs, at the settings of Trinity-RFT's ReAct example.
# docs/environments.md pairs the keys.
data:
  train_files: openai/gsm8k:main@train
  val_files: openai/gsm8k:main@test
  prompt_key: question
  max_prompt_length: 8192 # with a response, 24576
  max_response_length: 16384 # per turn
  rollout_batch_size: 32

algorithm:
  adv_estimator: multi_step_grpo
  use_kl_loss: true
  kl_penalty: mse
  kl_coef: 0.001
  importance_correction: true # Trinity-RFT takes its ratios against the engine's log-probabilities

worker:
  hybrid_engine: false
  agent:
    workflow: environments/calculator.py:run
    max_turns: 10
    max_timeout: 360
    max_retry_times: 2
    runner_per_model: 8
    tool_call_parser: hermes
    reasoning_parser: deepseek_r1 # set null for a model that does not write </think>, or it never answers
  actor:
    global_batch_size: 32
    max_tokens_per_pack: 24576
    ulysses_size: 2
    max_grad_norm: 1.0
    clip_ratio_low: 0.2
    clip_ratio_high: 0.2
    clip_ratio_dual: 3.0
    model:
      model_path: Qwen/Qwen3-8B
    optim:
      lr: 1.0e-6
  rollout:
    engine_num: 4
    n: 8
    temperature: 1.0
    seed: 42
    val_override_config: {n: 1}

synchronizer:
  sync_style: dynamic_by_explorer
  sync_interval: 2

trainer:
  total_epochs: 1
  experiment_name: gsm8k_calculator
  n_gpus_per_node: 8
  val_freq: 50
  save_freq: 100
