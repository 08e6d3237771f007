# Text-only maths with DAPO's clipping and filtering, sized for 4 GPUs of 80 GB.
data:
  train_files: hiyouga/math12k@train
  val_files: hiyouga/math12k@test
  prompt_key: problem
  format_prompt: examples/format_prompt/math.jinja
  max_prompt_length: 1024
  max_response_length: 4096
  rollout_batch_size: 256

algorithm:
  disable_kl: true
  importance_correction: true
  online_filtering: true
  filter_key: accuracy

worker:
  actor:
    global_batch_size: 64
    clip_ratio_high: 0.28
    model:
      model_path: Qwen/Qwen3-4B
  rollout:
    n: 8
    gpu_memory_utilization: 0.6
    val_override_config: {temperature: 0.6, top_p: 0.95, n: 4}
  reward:
    reward_function: reward_functions/math.py:compute_score

trainer:
  max_steps: 200
  experiment_name: qwen3_4b_math
  n_gpus_per_node: 4
  val_freq: 10
  save_freq: 10
  save_limit: 3
