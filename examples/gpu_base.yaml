# A base for GPU runs, with the settings that EasyR1's launch scripts expect of its own examples/config.yaml.
# Override the model, the data and the reward on the command line.
data:
  train_files: hiyouga/math12k@train
  val_files: hiyouga/math12k@test
  prompt_key: problem
  answer_key: answer
  format_prompt: examples/format_prompt/math.jinja
  max_prompt_length: 2048
  max_response_length: 2048
  filter_overlong_prompts: true
  rollout_batch_size: 512
  val_batch_size: 1024

algorithm:
  adv_estimator: grpo
  use_kl_loss: true
  kl_penalty: low_var_kl
  kl_coef: 1.0e-2

worker:
  actor:
    global_batch_size: 128
    model:
      model_path: Qwen/Qwen2.5-7B-Instruct
      lora:
        exclude_modules: .*visual.* # with a lora.rank, the vision tower gets no adapters
    optim:
      lr: 1.0e-6
    offload:
      offload_params: true
      offload_optimizer: true
  rollout:
    n: 5
    gpu_memory_utilization: 0.6
    val_override_config:
      temperature: 0.6
      top_p: 0.95
      n: 1
  ref:
    offload:
      offload_params: true
  reward:
    reward_function: reward_functions/math.py:compute_score
    num_cpus: 8

trainer:
  total_epochs: 15
  experiment_name: qwen2_5_7b_math
  val_freq: 5
  val_generations_to_log: 3
  save_freq: 5
  save_limit: 3
