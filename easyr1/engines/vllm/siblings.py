"""The order in which vLLM starts a recurrent model's responses."""

from typing import Any, NamedTuple


class _Group(NamedTuple):
    """vLLM's `Request`s, one per response, that share a prompt."""

    first: Any  # it computes the prompt
    siblings: list[Any]


class HeldSiblings:
    """Responses that are kept out of vLLM's queue until the first one with their prompt has been prefilled.

    vLLM cannot use a recurrent state in the pass that caches it, and its scheduler stops at the first response that
    must wait. Left in the queue, each group's second response would hold up all later groups for two or three passes:

        vLLM's order    A1 | . | A2 A3 B1 | . | B2 B3 C1 | . | C2 C3
        this order      A1 B1 C1 | . | A2 A3 B2 B3 C2 C3

    A held response is still the scheduler's, so aborts reach it, and it keeps its seed.
    """

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.groups: dict[bytes, _Group] = {}  # by the prefix cache's hash of the prompt, which covers its media

    def hold(self, response_ids: list[str]) -> None:
        """Of these newly queued responses, take out those whose prompt another is about to compute."""
        for response in (self.scheduler.requests[name] for name in response_ids):
            if not response.block_hashes:  # too short to be shared
                continue
            group = self.groups.setdefault(response.block_hashes[-1], _Group(response, []))
            if response is not group.first:
                self.scheduler.waiting.remove_request(response)
                group.siblings.append(response)

    def release(self) -> None:
        """Queue the siblings of each first response that has been prefilled or aborted. Call it before each pass.

        They go ahead of the prompts that have not begun, so that their state is still cached when their turn comes.
        """
        ready = [key for key, (first, _) in self.groups.items() if first.is_finished() or _is_prefilled(first)]
        released = [response for key in ready for response in self.groups.pop(key).siblings]
        if not released:
            return
        waiting, firsts = self.scheduler.waiting, {group.first.request_id for group in self.groups.values()}
        place = next((index for index, response in enumerate(waiting) if response.request_id in firsts), len(waiting))
        for response in reversed(released):
            if not response.is_finished():
                waiting.insert(place, response)


def _is_prefilled(response: Any) -> bool:
    return response.num_computed_tokens >= response.num_prompt_tokens
