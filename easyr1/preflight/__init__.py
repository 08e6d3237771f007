"""What can be found out about a run without its weights: `easyr1 check` and `easyr1 score`."""
