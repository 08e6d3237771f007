"""A plugin that uses every method, randomness and state, for the tests of layouts and of resuming."""

from PIL import ImageOps

from easyr1.api import Plugin


class Everything(Plugin):
    views_have_gradient = True

    def __init__(self):
        self.visits = {}

    def row_weight(self, row_id, row, step):
        return 0.6 * 0.5 ** self.visits.get(row_id, 0)

    async def rollout(self, prompt, policy, step):
        plain = policy.generate(prompt, 2)
        flipped = policy.generate(prompt.map_pictures(ImageOps.flip), 2, prefix="so"[: step.rng.integers(3)])
        responses = await plain + await flipped
        for again in await policy.generate(prompt.replace(text=f"Again: {responses[0].text}"), 1):
            responses.append(again)
        responses[2].prompt = prompt
        return responses

    def select(self, groups, step):
        for group in groups:
            self.visits[group[0].prompt.row_id] = self.visits.get(group[0].prompt.row_id, 0) + 1
        responses = [response for group in groups for response in group]
        return [responses[index] for index in step.rng.integers(len(responses), size=14)]

    def views(self, prompt, step):
        angle = step.rng.uniform(0, 360)
        return {"turned": prompt.map_pictures(lambda image: image.rotate(angle))}

    def advantages(self, groups, step):
        for response in (response for group in groups for response in group):
            response.values["entropy"] = response.entropy
            response.advantages += 0.1 * (response.views["turned"] - response.old_log_probs)

    def loss(self, inputs, step):
        weight = 0.01 * sum(self.visits.values()) * step.number / step.total
        term = (inputs.log_probs - inputs.views["turned"]).square() - 0.1 * inputs.entropy
        return inputs.policy_loss * inputs.values["entropy"] + weight * term, {"term": term}

    def state_dict(self):
        return {"visits": self.visits}

    def load_state_dict(self, state):
        self.visits = state["visits"]
