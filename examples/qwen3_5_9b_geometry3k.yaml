# Qwen3.5-9B on Geometry3K, sized for 8 GPUs of 80 GB. It needs the `fla` extra to be fast.
data:
  train_files: hiyouga/geometry3k@train
  val_files: hiyouga/geometry3k@test
  prompt_key: problem
  format_prompt: examples/format_prompt/boxed.jinja
  chat_template_kwargs: {enable_thinking: false} # with thinking, raise max_response_length
  max_prompt_length: 2048
  max_response_length: 2048
  rollout_batch_size: 512

algorithm:
  use_kl_loss: true
  kl_penalty: low_var_kl
  kl_coef: 1.0e-2
  importance_correction: true

worker:
  actor:
    global_batch_size: 128
    model:
      model_path: Qwen/Qwen3.5-9B
  rollout:
    n: 5
    gpu_memory_utilization: 0.6
    val_override_config: {temperature: 0.6, top_p: 0.95, n: 1}
  reward:
    reward_function: reward_functions/math.py:compute_score
    reward_function_kwargs: {format_weight: 0.0} # the chat template writes the think tags

trainer:
  total_epochs: 15
  experiment_name: qwen3_5_9b_geometry3k
  n_gpus_per_node: 8
  val_freq: 5
  save_freq: 5
  save_limit: 3
  max_restarts: 2
