"""What the methods with a critic share: its values, and the check that it can read the actor's prompts."""

from easyr1.cluster.workers import Workers
from easyr1.config.schema import Config
from easyr1.engines.registry import load_prompt_format
from easyr1.messages import UserError
from easyr1.models.prompt_format import PromptFormat
from easyr1.models.registry import why_no_sharing
from easyr1.records import Trunk, branches_of


def compute_values(workers: Workers, trunks: list[Trunk]) -> None:
    """Give each branch of these trunks the critic's output before each of its tokens."""
    for branch, values in zip(branches_of(trunks), workers.compute_values(trunks), strict=True):
        branch.values = values


def require_same_prompts(config: Config, actor_format: PromptFormat) -> None:
    """Refuse a critic that would tokenize otherwise. It is given the actor's very tokens, positions and pixels."""
    critic_format = load_prompt_format(config, actor_format.processor.chat_template, config.worker.critic.model)
    if critic_format.tokenization() != actor_format.tokenization():
        raise UserError(
            f"worker.critic.model.model_path: {config.worker.critic.model.model_path} does not turn text and media "
            "into the same tokens as the actor. Choose a model of the actor's family, or leave it unset."
        )
    if config.worker.critic.ulysses_size > 1 and (reason := why_no_sharing(critic_format.model_config)):
        raise UserError(f"worker.critic.ulysses_size: this model cannot be packed, since {reason}. Set it to 1.")
