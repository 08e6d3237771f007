# Qwen3.5-4B on Geometry3K with LoRA, sized for one GPU of 80 GB. It needs the `fla` extra to be fast.
data:
  train_files: hiyouga/geometry3k@train
  val_files: hiyouga/geometry3k@test
  prompt_key: problem
  format_prompt: examples/format_prompt/boxed.jinja
  chat_template_kwargs: {enable_thinking: false} # with thinking, raise max_response_length
  max_prompt_length: 2048
  max_response_length: 2048
  rollout_batch_size: 128

algorithm:
  use_kl_loss: true
  kl_penalty: low_var_kl
  kl_coef: 1.0e-2
  importance_correction: true

worker:
  actor:
    global_batch_size: 32
    model:
      model_path: Qwen/Qwen3.5-4B
      freeze_vision_tower: true # so that vLLM takes the adapter itself
      lora: {rank: 32, alpha: 64}
    optim:
      lr: 1.0e-5
  rollout:
    n: 5
    gpu_memory_utilization: 0.6
    val_override_config: {temperature: 0.6, top_p: 0.95, n: 1}
  reward:
    reward_function: reward_functions/math.py:compute_score
    reward_function_kwargs: {format_weight: 0.0} # the chat template writes the think tags

trainer:
  total_epochs: 3
  experiment_name: qwen3_5_4b_lora_geometry3k
  n_gpus_per_node: 1
  val_freq: 5
  save_freq: 5
  save_limit: 3
  max_restarts: 2
