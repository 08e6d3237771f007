# SmolVLM2-256M practises reading handwritten digits. It runs on a CPU, and on a GPU if there is one.
#   easyr1 check config=config.yaml    try the data and the reward, and estimate memory
#   easyr1 train config=config.yaml    any key can be overridden, as in trainer.max_steps=30
# Paths start from the working directory, or else from this file's folder.
data:
  train_files: data/train.jsonl # or CSV, Parquet, a folder of them, or a Hub id
  val_files: data/val.jsonl
  prompt_key: prompt # the column with the question, and one <image> marker per image
  image_key: images # paths, which start from the table's folder
  answer_key: answer # the reward gets it as ground_truth
  format_prompt: prompt.jinja
  max_prompt_length: 512 # tokens, images included
  max_response_length: 4 # raise it for answers longer than a word or two
  max_pixels: 262144 # one 512 x 512 tile per image
  rollout_batch_size: 4 # prompts per step

algorithm:
  adv_estimator: grpo
  disable_kl: true # no reference model

worker:
  actor:
    global_batch_size: 4 # prompts per optimizer step; it divides rollout_batch_size
    model:
      model_path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
      freeze_vision_tower: true # so each image goes through the tower once in the whole run
      enable_gradient_checkpointing: false # set it to true for a larger model
    optim:
      lr: 3.0e-6
  rollout:
    n: 8 # responses per prompt
  reward:
    reward_function: reward.py:compute_score

trainer:
  max_steps: 10
  experiment_name: starter # the run's folder is checkpoints/easy_r1/starter
  val_freq: 5
  save_limit: 1
  dump_rollouts: true # for easyr1 score
