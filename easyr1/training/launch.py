"""The first moments of a run, before torch is imported."""

import shlex
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from easyr1.config.credentials import scrubbed_argument
from easyr1.config.hardware import count_gpus
from easyr1.config.schema import Config
from easyr1.config.versions import installed_versions, unsupported
from easyr1.host_memory import importing_torch, use_huge_pages
from easyr1.messages import UserError, log, quiet_libraries, warn_once
from easyr1.rewards.routing import open_rewards
from easyr1.training.interrupts import Interrupts


def launch(
    config: Config,
    command: Sequence[str] = (),
    skip_if_done: bool = False,
    why_no_training: str | None = None,
    on_start: Callable[[], None] | None = None,
) -> Path:
    """Train. If the run stops early, its error ends with how to resume, by `command` if there is one.

    With `skip_if_done`, a run that has finished and has its export starts no workers. With `why_no_training`, one that
    has not finished is refused with that message. `on_start` is called once nothing has refused or skipped the run.
    """
    began = time.monotonic()
    quiet_libraries()
    if config.trainer.device == "cpu":
        use_huge_pages()
    config.trainer.save_checkpoint_path = str(Path(config.run_folder).expanduser().absolute())
    # The reward processes start first, and import the user's script while this one imports torch.
    with Interrupts() as interrupts, open_rewards(config) as rewards:
        with importing_torch():
            from easyr1.checkpoint.run_folder import RunFolder
            from easyr1.cluster.machine import require_driver
            from easyr1.training.mirror import Mirror
            from easyr1.training.rollout.agent import open_environments
            from easyr1.training.run import Run

        for message in unsupported(installed_versions()):
            warn_once(message)
        if config.trainer.device == "cuda" and count_gpus():  # before any download
            require_driver()
        with RunFolder(config.run_folder) as folder, open_environments(config) as environments, ExitStack() as stack:
            mirror = Mirror(config.trainer, folder) if config.trainer.remote_checkpoint_path else None
            was_downloaded = mirror and mirror.restore()
            try:
                run = Run(config, folder, rewards, environments, interrupts, began)
            except UserError as error:
                if was_downloaded:
                    error.add_note(
                        f"The checkpoint in {folder.path} has just come from trainer.remote_checkpoint_path. "
                        "A new run needs another place there too."
                    )
                raise
            if why_no_training and run.final_step() is None:
                raise UserError(why_no_training)
            if mirror and not config.trainer.val_only:  # only now, since a run that is refused must write nothing there
                stack.enter_context(mirror.running())
            if skip_if_done and (model := run.finished_model()):
                log.info("It is done.")
                return model
            if on_start:
                on_start()
            try:
                return run.train_with_restarts()
            except UserError as error:
                if run.last_checkpoint and not config.trainer.val_only:
                    error.add_note(_how_to_resume(config, run.last_checkpoint, command))
                raise


def _how_to_resume(config: Config, checkpoint: Path, command: Sequence[str]) -> str:
    trainer, extra = config.trainer, []
    if checkpoint.parent.samefile(config.run_folder):
        if trainer.load_checkpoint_path:
            extra.append("trainer.load_checkpoint_path=null")
        if not trainer.find_last_checkpoint:
            extra.append("trainer.find_last_checkpoint=true")
    if command:
        how = f"run:\n  {shlex.join([*map(scrubbed_argument, command), *extra])}"
    else:
        how = " with ".join(["train again", *extra]) + "."
    return f"The last checkpoint is {checkpoint}. To resume, {how}"
