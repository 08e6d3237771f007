"""Multi-step episodes: users' environments and workflows, and the chat endpoint through which they reach the policy."""
