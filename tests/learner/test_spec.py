"""A learner needs the description of one model, and no run."""

import numpy as np
import torch

from easyr1.config.schema import FsdpConfig, ModelConfig, TrainedModelConfig
from easyr1.learner.learner import Learner
from easyr1.learner.loss import ActorLoss
from easyr1.learner.ranks import Ranks
from easyr1.learner.spec import LearnerSpec
from easyr1.models.prompt_format import PromptFormat
from easyr1.models.source import load_model_config, load_processor
from easyr1.records import Branch, MiniBatch, Trunk
from tests.support import oracle


class Likelihood(ActorLoss):
    scores_raw_logits = True

    def __call__(self, outputs, micro_batch):
        return -outputs.log_probs.sum(), {}


def test_it_scores_as_transformers_does_and_learns_without_a_config(tiny_model):
    model = ModelConfig(str(tiny_model("llama")))
    spec = LearnerSpec(TrainedModelConfig(model=model, fsdp=FsdpConfig(torch_dtype="fp32", mp_param_dtype="fp32")))
    prompt_format = PromptFormat(load_processor(model), load_model_config(model), None, "transformers")
    learner = Learner(spec, prompt_format, Ranks(torch.device("cpu")), Likelihood())
    prompt, response = prompt_format.build("Say abc", []), np.array(prompt_format.tokenize("abc"))
    trunks = [Trunk(prompt, [Branch(response, np.zeros(3, np.float32))])]

    [before] = learner.compute_log_probs(trunks)
    logits = oracle.load(model.model_path)[0](torch.tensor([[*prompt.ids, *response]])).logits[0, -4:-1]
    np.testing.assert_allclose(before.log_probs, logits.log_softmax(-1)[range(3), response].detach(), atol=1e-5)
    learner.update(MiniBatch.of(trunks), lr=1e-3)
    assert learner.compute_log_probs(trunks)[0].log_probs.sum() > before.log_probs.sum()
