"""The methods, by the names under which `config/methods.py` declares what each needs."""

from easyr1.config.schema import Config
from easyr1.methods.distill.on_policy import OnPolicyDistillation
from easyr1.methods.distill.rlsd import Rlsd
from easyr1.methods.distill.sdar import Sdar
from easyr1.methods.grpo import Grpo
from easyr1.methods.plugged.method import PluggedGrpo
from easyr1.methods.ppo import Ppo
from easyr1.methods.protocol import Method
from easyr1.methods.sft import Sft
from easyr1.methods.webrl.method import WebRl
from easyr1.models.prompt_format import PromptFormat

METHODS: dict[str, type[Method]] = {
    "grpo": Grpo,
    "plugged_grpo": PluggedGrpo,
    "rlsd": Rlsd,
    "sdar": Sdar,
    "ppo": Ppo,
    "webrl": WebRl,
    "sft": Sft,
    "distill": OnPolicyDistillation,
}


def create_method(config: Config, prompt_format: PromptFormat) -> Method:
    return METHODS[config.method.name](config, prompt_format)
