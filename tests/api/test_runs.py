"""What holds for any run also holds with a plugin."""

import shutil
import textwrap

import numpy as np
import pytest

from easyr1.cli.main import main
from easyr1.messages import UserError
from easyr1.tracking.rollout_dump import read_rollouts
from easyr1.tracking.samples import read_samples, thumbnails
from tests.support.prompts import assert_same_gradients
from tests.support.runs import MIXED_ROWS, ROOT, Project, assert_identical

EVERYTHING = [f"algorithm.plugin={ROOT}/tests/api/everything.py:Everything", "worker.actor.global_batch_size=2"]
EVERYTHING += ["algorithm={online_filtering: true, disable_kl: false, importance_correction: true}"]
EVERYTHING += [
    "trainer={dump_rollouts: true, save_freq: 1}",
    "worker.actor.optim.lr=1e-5",
    "data.max_prompt_length=900",
]
EVERYTHING += ["worker.actor.max_tokens_per_pack=300"]


def plugin(folder, body):
    """Writes a plugin with this body, and returns its setting."""
    head = "import asyncio\nimport numpy as np\nfrom easyr1.api import Plugin\n\nclass Mine(Plugin):\n"
    (folder.folder / "mine.py").write_text(head + textwrap.indent(textwrap.dedent(body).strip(), "    "))
    return "algorithm.plugin=mine.py:Mine"


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory, tiny_model):
    folder = Project(tmp_path_factory.mktemp("plugin"), tiny_model("qwen2_5_vl"), MIXED_ROWS, frame_lists=True)
    return folder, folder.train(*EVERYTHING, name="one")


def assert_same_training(run, expected):
    assert run.responses == expected.responses
    assert_same_gradients(run.gradients(), expected.gradients(), 1e-3)
    assert run.series("actor/term") == pytest.approx(expected.series("actor/term"), rel=1e-3)
    assert max(run.series("rollout/logprob_gap_max")) < 1e-3


def test_a_resume_is_exact(one_rank, caplog):
    folder, expected = one_rank
    shutil.rmtree(shutil.copytree(expected.folder, folder.folder / "resumed") / "global_step_2")
    assert_identical(folder.train(*EVERYTHING, name="resumed"), expected)
    assert "the plugin's state" in caplog.text and "Restarting" not in caplog.text
    assert expected.series("rollout/skipped_prompts")[1] > 0 and expected.series("rollout/failed_rewards") == [0, 0]


@pytest.mark.parametrize("other", ["worker.actor.padding_free=false", "data.mini_rollout_batch_size=1"])
def test_neither_packing_nor_looking_ahead_changes_anything(one_rank, other):
    folder, expected = one_rank
    assert_same_training(folder.train(*EVERYTHING, other, name=other[-1]), expected)


@pytest.mark.slow
@pytest.mark.usefixtures("shared_ray")
@pytest.mark.parametrize(
    "layout",
    [
        ["trainer.n_gpus_per_node=4", "worker.actor.ulysses_size=2"],
        pytest.param(["trainer.n_gpus_per_node=3", "worker.hybrid_engine=false"], marks=pytest.mark.extra),
    ],
    ids=["ulysses", "separate"],
)
def test_several_ranks_train_as_one_does(one_rank, layout):
    folder, expected = one_rank
    assert_same_training(folder.command(*EVERYTHING, *layout, name=layout[0][-1]), expected)


def test_the_report_has_the_altered_pictures_and_select_leaves_altered_prompts_out(one_rank, tmp_path):
    run = one_rank[1]
    sample = next(each for each in read_samples(run.folder) if each["media"])
    flipped, reworded, turned = sample["other_prompts"]
    assert reworded["prompt"].count("Again: ") == 1 and not reworded["media"] and turned["name"] == "view turned"
    own, other = (np.float32(thumbnails(each)[0].convert("L")) for each in (sample, flipped))
    assert abs(own[::-1] - other).mean() < 0.3 * abs(own - other).mean()

    assert main(["select", str(run.folder), "-o", str(tmp_path / "rows.jsonl"), "--min_score=2"]) == 1
    groups = [group for group in read_rollouts(run.folder) if group.inputs[0]["media"]]
    assert all([bool(each.get("is_altered")) for each in group.inputs] == [0, 0, 0, 1, 1] for group in groups)


def test_a_plugin_that_changes_nothing_trains_the_same_weights(project):
    folder, common = project("qwen2_5_vl", rows=MIXED_ROWS), ["worker.actor.model.lora.rank=2"]
    body = """
        async def rollout(self, prompt, policy, step):
            return await policy.generate(prompt.map_pictures(lambda image: image))
        def select(self, groups, step):
            return [response for group in groups for response in group]
        def loss(self, inputs, step):
            return inputs.policy_loss
    """
    run, expected = folder.train(plugin(folder, body), *common), folder.train(*common, name="plain")
    assert run.series("reward/overall") == expected.series("reward/overall")
    assert_same_gradients(run.gradients(), expected.gradients())


def test_row_weights_are_chances(project):
    folder = project()
    body = """
        def row_weight(self, row_id, row, step):
            return {"0": 1, "1": 0.25}.get(row["answer"], 0)
    """
    sizes = ["data.rollout_batch_size=8", "worker.rollout.n=2", "data.max_response_length=1", "trainer.max_steps=10"]
    run = folder.train(plugin(folder, body), *sizes, "trainer.dump_rollouts=true", "worker.actor.global_batch_size=8")
    answers = [group.inputs[0]["ground_truth"] for group in read_rollouts(run.folder)]
    assert set(answers) == {"0", "1"} and answers.count("1") / 80 == pytest.approx(0.2, abs=0.1)


def test_other_sizes_and_numbers_of_pictures_and_a_prefix_that_fills_the_response(project, caplog):
    folder = project("qwen2_5_vl", rows=MIXED_ROWS, frame_lists=True)
    body = """
        async def rollout(self, prompt, policy, step):
            short = prompt.replace(videos=[video[:2] for video in prompt.videos])
            small = short.map_pictures(lambda picture: picture.resize((30, 60)))
            assert all(image.size == (30, 60) for image in small.images)
            assert await policy.generate(prompt, 1, prefix="a long prefix") == []
            [whole] = await policy.generate(prompt, 1, prefix="Wait,")
            assert whole.text.startswith("Wait,") and (whole.forced, len(whole.tokens)) == (5, 6)
            whole.values["tag"] = 3
            return [whole, *await policy.generate(small), *await policy.generate(prompt, 1, temperature=0)]
        def advantages(self, groups, step):
            assert groups[0][0].values["tag"] == 3
    """
    run = folder.train(plugin(folder, body), "data.rollout_batch_size=8", "trainer.max_steps=1")
    assert run.series("rollout/logprob_gap_max")[0] < 1e-3 and run.series("rollout/responses") == [48]
    assert run.series("plugin/tag") == [3] and caplog.text.count("leave no room for a token") == 1


def test_responses_that_the_reward_fails_on_are_left_out_and_counted(project):
    reward = "def score(items): return [float('nan') if i == 1 else i % 3 for i, _ in enumerate(items)]"
    folder = project(reward=reward)
    setting = plugin(folder, "async def rollout(self, prompt, policy, step): return await policy.generate(prompt, 5)")
    run = folder.train(setting, "worker.reward.max_failure_share=1", "trainer.max_steps=1")
    [failed], [scored] = run.series("rollout/failed_rewards"), run.series("rollout/scored_responses")
    assert failed > 0 and failed + scored == 20


GENERATES = "async def rollout(self, prompt, policy, step):\n    responses = await policy.generate(prompt)\n    "
PASSES = GENERATES + "return responses"
STATE = "\ndef state_dict(self): return {{'n': {}}}\ndef load_state_dict(self, state): pass"
MISTAKES = {
    "def loss(self, inputs, step): return inputs.policy_loss.mean()": "`loss`: the loss has shape []",
    "def loss(self, inputs, step): return inputs.log_probs.log()": "the loss or its gradient is not finite",
    "def loss(self, inputs, step): return inputs.views['dark']": "line 6, in loss",
    "def advantages(self, groups, step): groups[0][0].advantages = [1, 2]": "the shape [2] as the advantages",
    "def advantages(self, groups, step): groups[0][0].values['x'] = np.nan": "gave nan as values['x']",
    "def advantages(self, groups, step): groups[0][0].advantage = 1": "has no attribute 'advantage'",
    "def advantages(self, groups, step): groups[0][0].reward += 1": "changed a score",
    "def advantages(self, groups, step): return [1]": "returned something",
    "def advantage(self, groups, step): pass": "Rename it to `advantages`",
    "def select(self, groups, step): return groups": "one flat list of responses",
    "def views(self, prompt, step): return {'same': prompt}": "nothing reads its views",
    "def views(self, prompt, step): return prompt\ndef advantages(self, *_): pass": "a dict of views",
    "def views(self, prompt, step): return {'x': prompt.replace(text='x' * 600)}\ndef advantages(self, *_): pass": (
        "Raise data.max_prompt_length"
    ),
    "def views(self, prompt, step): return prompt.map_pictures(np.asarray)\ndef loss(self, *_): pass": "a Pillow image",
    "def row_weight(self, row_id, row, step): return 2": "Return a number from 0 to 1",
    "def rollout(self, prompt, policy, step): return []": "write `async def rollout`",
    GENERATES + "await asyncio.sleep(0)": "may await only",
    GENERATES + "return responses * 2": "a response twice",
    GENERATES + "responses[0].text = 'x'; return responses": "changed a response's text",
    GENERATES + "responses[0].reward = float('inf'); return responses": "a finite `overall`",
    GENERATES + "await policy.generate('Hello')": "must be a View",
    GENERATES + "await policy.generate(prompt, prefix='<|image_pad|>')": "cannot continue the prefix",
    "n = 0\n" + GENERATES + "self.n += 1; return responses" + STATE.format("self.n"): "changed its state",
    PASSES + STATE.format("{1: 2}"): "with text as keys",
    PASSES + "\ndef state_dict(self): return {}": "needs both `state_dict` and",
    "size = 1": "it changes nothing",
}


@pytest.mark.parametrize("body", MISTAKES, ids=MISTAKES.values())
def test_check_names_the_plugin_and_its_mistake(project, capsys, body):
    folder = project("qwen2_5_vl", rows=[["image"]] * 4)
    assert main(["check", f"config={folder.config}", plugin(folder, body)]) == 1
    problem = capsys.readouterr().out.partition("\nAlgorithm\n")[2].partition("\nDisk\n")[0]
    assert "algorithm.plugin (" in problem and "Mine" in problem and MISTAKES[body] in problem


@pytest.mark.parametrize("paper", sorted((ROOT / "examples/papers").glob("*.yaml")), ids=lambda file: file.stem)
def test_check_passes_each_paper(project, capsys, paper):
    folder = project("qwen2_5_vl", rows=[["video", "image"]] * 4, frame_lists=True)
    assert main(["check", f"config={folder.config}", f"config={paper}", "data.max_prompt_length=900"]) == 0
    assert "Your scripts ran on " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("key", "source", "message"),
    [
        ("algorithm.adv_estimator", "def main(groups): return [[1]]", "one advantage per response"),
        ("worker.actor.loss_type", "def main(inputs): return inputs.log_probs.sqrt()", "is not finite"),
    ],
)
def test_check_calls_an_estimator_and_a_loss_too(project, capsys, key, source, message):
    folder = project()
    (folder.folder / "own.py").write_text(source)
    assert main(["check", f"config={folder.config}", f"{key}=own.py"]) == 1
    assert f"Problem: {key} (" in (output := capsys.readouterr().out) and message in output


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["algorithm.partial_rollout.enable=true"], "partial_rollout.enable does not work with the `rollout`"),
        (["algorithm.adv_estimator=remax"], "adv_estimator does not work"),
        (["algorithm.old_log_probs=engine"], "old_log_probs does not work"),
        (["algorithm.adv_estimator=gae"], "algorithm.plugin: it changes GRPO .* this run is ppo"),
        (["algorithm.plugin_kwargs.gama=1"], "plugin_kwargs do not fit Mine: .*'gama'"),
        (["worker.hybrid_engine=false", "trainer.n_gpus_per_node=2", "synchronizer.sync_offset=1"], "run ahead"),
    ],
)
def test_a_pairing_that_cannot_work_is_refused_by_name(project, settings, message):
    folder = project()
    with pytest.raises(UserError, match=message):
        folder.train(plugin(folder, PASSES + STATE.format(0)), *settings)


def test_no_selection_and_no_row(project):
    folder = project()
    run = folder.train(plugin(folder, "def select(self, groups, step): return []"), "algorithm.disable_kl=false")
    assert run.series("plugin/selected_responses") == [0, 0] and not run.series("actor/grad_norm")
    with pytest.raises(UserError, match="let no row through"):
        folder.train(plugin(folder, "def row_weight(self, *_): return 0"), name="none")


def test_views_and_a_selection_work_with_partial_rollouts_and_kl_in_the_reward(project):
    folder = project("qwen2_5_vl", rows=MIXED_ROWS)
    body = """
        def select(self, groups, step):
            return [group[0] for group in groups]
        def views(self, prompt, step):
            return {"blind": prompt.replace(images=[], videos=[])}
        def loss(self, inputs, step):
            return inputs.policy_loss, {"gap": inputs.log_probs - inputs.views["blind"]}
    """
    settings = ["algorithm={disable_kl: false, use_kl_loss: false, partial_rollout: {enable: true}}"]
    run = folder.train(plugin(folder, body), *settings)
    assert all(run.series("actor/gap")) and len(run.series("actor/kl_penalty")) == 2
