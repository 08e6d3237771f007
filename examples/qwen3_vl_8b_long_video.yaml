# Qwen3-VL-8B on long clips, sized for 8 GPUs of 80 GB. Set VIDEO_DATA to a table with OneThinker's columns.
data:
  train_files: ${oc.env:VIDEO_DATA,examples/onethinker/train.jsonl}
  prompt_key: problem
  format_prompt: examples/format_prompt/onethinker.jinja
  video_fps: 2
  video_max_frames: 512
  min_pixels: 4096
  max_pixels: 131072 # 128 tokens for each pair of frames
  max_prompt_length: 36864
  max_response_length: 4096
  rollout_batch_size: 64

algorithm:
  adv_estimator: ema_grpo
  disable_kl: true
  importance_correction: true
  online_filtering: true
  filter_key: accuracy

worker:
  actor:
    global_batch_size: 32
    ulysses_size: 4
    model:
      model_path: Qwen/Qwen3-VL-8B-Instruct
      freeze_vision_tower: true
      vision_cache_gb: 16
    optim:
      lr: 2.0e-6
    offload:
      offload_optimizer: true
  rollout:
    n: 8
    tensor_parallel_size: 2
    gpu_memory_utilization: 0.6
  reward:
    reward_function: reward_functions/onethinker.py:compute_score

trainer:
  total_epochs: 1
  experiment_name: qwen3_vl_8b_long_video
  n_gpus_per_node: 8
  save_every_minutes: 30
  save_limit: 2
  max_restarts: 2
