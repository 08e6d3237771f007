"""The scoring contract, and the processes that run a user's reward function."""
