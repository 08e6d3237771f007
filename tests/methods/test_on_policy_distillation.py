"""On-policy distillation, against plain transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf

from easyr1.cli.main import main
from easyr1.messages import UserError
from easyr1.methods.distill.on_policy import OnPolicyDistillation
from tests.methods.test_sft import first_gradients
from tests.support import oracle
from tests.support.prompts import assert_same_gradients
from tests.support.runs import MIXED_ROWS
from tests.support.tiny_models import build

LARGER = {"hidden_size": 192, "num_hidden_layers": 3, "num_attention_heads": 6}


def settings(teacher):
    return ["algorithm.method=distill", f"worker.teacher.model_path={teacher}", "algorithm.disable_kl=false"]


@pytest.mark.parametrize("reward_coef", [0, 0.5])
def test_the_gradient_is_that_of_the_sampled_reverse_kl(project, tmp_path, monkeypatch, reward_coef):
    folder, teacher = project("qwen2_5_vl", rows=MIXED_ROWS), build("qwen2_5_vl", tmp_path / "teacher", LARGER)
    batches, update = [], OnPolicyDistillation.update
    monkeypatch.setattr(
        OnPolicyDistillation, "update", lambda self, batch: update(self, batches.append(batch) or batch)
    )
    once = ["trainer.max_steps=1", "worker.actor.max_grad_norm=1e9", "data.max_prompt_length=2000"]
    run = folder.train(*settings(teacher), *once, f"algorithm.distill.reward_coef={reward_coef}")

    [batch], (student, processor), (larger, _) = batches, oracle.load(folder.model), oracle.load(teacher)
    log_probs, kls, advantages = [], [], []
    for group in batch.groups:
        rewards = np.array([episode.reward for episode in group.episodes])
        for episode, advantage in zip(
            group.episodes, (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6), strict=True
        ):
            turn = episode.turns[0]
            log_probs.append(oracle.response_log_probs(student, processor, turn.prompt, turn.ids))
            kls.append((log_probs[-1] - oracle.response_log_probs(larger, processor, turn.prompt, turn.ids)).detach())
            advantages.append(reward_coef * advantage - kls[-1])
    (-torch.cat(advantages) * torch.cat(log_probs)).mean().backward()
    assert run.series("actor/teacher_kl") == [pytest.approx(float(torch.cat(kls).mean()), abs=1e-4)]
    assert_same_gradients(first_gradients(run), {name: weight.grad for name, weight in student.named_parameters()})
    assert run.series("reward/overall") and not run.series("timing_s/ref")


@torch.no_grad()
def exact_kl(student_folder, teacher_folder):
    """The reverse KL per token over the whole vocabulary, on the student's own samples for a new prompt."""
    (student, tokenizer), (teacher, _) = oracle.load(student_folder), oracle.load(teacher_folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Row 9. "}], add_generation_prompt=True)
    ids, kls = torch.tensor([prompt["input_ids"]] * 64), []
    torch.manual_seed(0)
    for _ in range(6):
        ours, theirs = (model(ids).logits[:, -1, : len(tokenizer)].log_softmax(-1) for model in (student, teacher))
        kls.append((ours.exp() * (ours - theirs)).sum(-1).mean())
        ids = torch.cat([ids, ours.exp().multinomial(1)], dim=1)
    return float(np.mean(kls))


@pytest.mark.slow
def test_a_student_closes_over_half_of_its_kl_without_any_reward(project, tmp_path):
    """The teacher has learnt the rows' answers. A random one's output is half noise, which no student can predict."""
    folder, untrained = project(), build("llama", tmp_path / "teacher", LARGER)
    lesson = [
        "algorithm.method=sft",
        "data.response_key=answer",
        "trainer.max_steps=10",
        "worker.reward.reward_function=",
    ]
    taught = folder.train(*lesson, f"worker.actor.model.model_path={untrained}", name="teacher")
    teacher = taught.folder / "global_step_10/actor/huggingface"
    without_reward = ["worker.reward.reward_function=", "data.val_files=val.jsonl"]
    run = folder.train(*settings(teacher), *without_reward, "trainer.max_steps=60", "worker.rollout.n=8")
    before, after = (
        exact_kl(model, teacher) for model in (folder.model, run.folder / "global_step_60/actor/huggingface")
    )
    print(f"KL {before:.3f} -> {after:.3f}")
    assert after < 0.5 * before
    assert run.series("val/teacher_kl")[-1] < run.series("val/teacher_kl")[0] and not run.series("reward/overall")


def test_another_tokenizer_is_refused_before_any_weights_load(project, tmp_path):
    folder = project()
    teacher = shutil.copytree(folder.model, tmp_path / "teacher")
    (teacher / "model.safetensors").unlink()
    tokenizer = hf.AutoTokenizer.from_pretrained(teacher)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(teacher)
    with pytest.raises(UserError, match=r"worker\.teacher\.model_path: .* another tokenizer .* such as '<new>'"):
        folder.train(*settings(teacher))


def test_check_counts_a_teacher_that_is_offloaded_in_its_own_pass_only(project, tmp_path, capsys):
    folder = project()
    teacher = shutil.copytree(folder.model, tmp_path / "teacher")
    config = json.loads((teacher / "config.json").read_text()) | {"num_hidden_layers": 40, "intermediate_size": 60000}
    (teacher / "config.json").write_text(json.dumps(config))
    phases = []
    for offloaded in ("false", "true"):
        offloading = [f"worker.teacher.offload.offload_params={offloaded}", "worker.offload_interval=step"]
        assert main(["check", f"config={folder.config}", *settings(teacher), *offloading, "--gpu", "H100"]) == 0
        lines = capsys.readouterr().out.splitlines()
        phases.append([line.split()[0] for line in lines if "teacher 1.7" in line or "weights 1.7" in line])
    assert {"generation", "update", "teacher's"} <= set(phases[0]) and phases[1] == ["teacher's"]
