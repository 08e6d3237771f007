"""`trainer.remote_checkpoint_path`: copying a run's checkpoints and logs to a remote store, and resuming from there."""

import dataclasses
import os
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from easyr1.checkpoint.manifest import Damaged, files_digest, read_manifest, verify_files
from easyr1.checkpoint.migration import migrate
from easyr1.checkpoint.pruning import surplus_steps
from easyr1.checkpoint.remote import LOGS, MirrorIndex, RemoteStore, StoredCheckpoint
from easyr1.checkpoint.run_folder import RunFolder, step_folders
from easyr1.checkpoint.state import TrainerState
from easyr1.config.credentials import scrubbed
from easyr1.config.schema import TrainerConfig
from easyr1.files import fsync, set_aside, write_atomically
from easyr1.messages import UserError, listing, log
from easyr1.tracking.files import LogArchive

KEY = "trainer.remote_checkpoint_path"
ID_FILE = ".mirror_id"
POLL_SECONDS, LOG_SECONDS = 1.0, 60.0
RETRY_SECONDS = (2.0, 10.0, 30.0)  # the last repeats while the run trains. At its end, each is tried once.
_THREADS = 8
_LARGE_BYTES = 16 * 2**20  # such a file in a checkpoint never changes, so it need not be sent twice
_NOT_LOGS = (".", "global_step_", "unrounded_step_", "wandb")


class _TakenOver(Exception):
    """Another process has written the index."""


@contextmanager
def _as_user_error(url: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except ImportError as error:
        raise UserError(f"{KEY}: {error}. For S3, install easyr1's s3 extra.") from None
    except Exception as error:  # the stores' errors share no base class
        raise UserError(
            f"{KEY}: cannot use {scrubbed(url)}: {_reason(error)}\n"
            f"Check the address and the credentials. To continue without it, set {KEY}=null."
        ) from None


def holds_checkpoints(url: str) -> bool:
    with _as_user_error(url):
        index = RemoteStore(url).read_index()
    return bool(index and index.checkpoints)


class Mirror:
    """Keeps the store as the run's folder is. It watches the folder, so the loop and the saver know nothing of it."""

    def __init__(self, trainer: TrainerConfig, folder: RunFolder) -> None:
        assert trainer.remote_checkpoint_path
        self.trainer, self.folder, self.url = trainer, folder, scrubbed(trainer.remote_checkpoint_path)
        self.writer = uuid.uuid4().hex
        with _as_user_error(self.url):
            self.store = RemoteStore(trainer.remote_checkpoint_path)
            if self.store.lies_in(folder.path):
                raise UserError(f"{KEY}: {self.url} lies in the run's own folder. Name a place on another disk.")
            self.found = self.store.read_index()
            if not trainer.val_only:
                self.store.require_writable()
        own_id = (folder.path / ID_FILE).read_text() if (folder.path / ID_FILE).exists() else None
        name = f"{trainer.project_name}/{trainer.experiment_name}"
        self.index = self.found or MirrorIndex(own_id or uuid.uuid4().hex)
        self._require_own_run(own_id, name)
        self.index = dataclasses.replace(self.index, name=name)
        write_atomically(folder.path / ID_FILE, self.index.run.encode())
        self._sent: dict[str, tuple[int, int]] = {}  # by remote name: the size and the time of the file that went there
        self._ending = threading.Event()
        self._failure: str | None = None

    def _require_own_run(self, own_id: str | None, name: str) -> None:
        """Raise if the store holds a run that this one would resume by mistake, and then prune."""
        trainer, index = self.trainer, self.index
        if not index.checkpoints:
            return
        if self.folder.steps():
            if own_id != index.run:
                raise UserError(f"{KEY}: {self.url} holds another run than {self.folder.path} does. Give each its own.")
        elif index.name != name:
            raise UserError(
                f"{KEY}: {self.url} holds another run, {index.name}, and this is {name}. Give each its own, or to "
                "resume that one, set trainer.project_name and trainer.experiment_name back."
            )
        elif not (trainer.find_last_checkpoint or trainer.load_checkpoint_path or trainer.val_only):
            raise UserError(
                f"{KEY}: {self.url} already holds a run. To continue that one, set trainer.find_last_checkpoint=true. "
                "For a new run, name another place."
            )

    def restore(self) -> bool:
        """Download the newest whole checkpoint, the best and the logs, if the store is ahead. True if it was.

        A damaged checkpoint here does not count, and is set aside for the store's copy.
        """
        if not self.index.checkpoints:
            return False
        here, has_fetched = self.folder.newest_whole_step(), False
        errors: list[str] = []
        with _as_user_error(self.url):
            ahead = [each for each in reversed(self.index.checkpoints) if each.step > here]
            for newest in ahead:
                if staged := self._fetch(newest, errors):
                    self._fetch_logs()  # these two first, or a kill would leave the checkpoint without them
                    self._fetch_best(newest.step, errors)
                    if (target := self.folder.path / f"global_step_{newest.step}").exists():
                        log.warning(f"{target} is damaged, and is kept as {set_aside(target).name}. Using its copy.")
                    staged.rename(target)
                    fsync(self.folder.path)
                    has_fetched = True
                    break
        self.folder.discard_unfinished()
        if errors and not self.folder.steps():
            raise UserError(listing(f"No checkpoint in {self.url} can be used. To start afresh, change {KEY}.", errors))
        for message in errors:
            log.warning(f"{message} It is left out.")
        return has_fetched

    def _fetch(self, stored: StoredCheckpoint, errors: list[str]) -> Path | None:
        """Download a checkpoint into a staging folder. If it is damaged, add why to `errors`, and stop listing it."""
        log.info(f"Downloading step {stored.step} from {self.url}.")
        staging = self.folder.unfinished_path(stored.step)
        try:
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(lambda name: self._get(f"{stored.folder}/{name}", staging / name), stored.files))
            verify_files(staging, read_manifest(staging))
        except (FileNotFoundError, Damaged) as error:
            problem = error.args[1] if isinstance(error, Damaged) else "a file is missing"
            errors.append(str(Damaged(Path(stored.folder), problem)))
            whole = [each for each in self.index.checkpoints if each is not stored]
            self.index = dataclasses.replace(self.index, checkpoints=whole)
            return None
        return staging

    def _fetch_best(self, newest_step: int, errors: list[str]) -> None:
        for best in self.index.checkpoints:
            is_wanted = best.step in self.index.best_steps and best.step < newest_step
            if is_wanted and best.step not in self.folder.steps() and (staged := self._fetch(best, errors)):
                staged.rename(self.folder.path / f"global_step_{best.step}")

    def _fetch_logs(self) -> None:
        archive = LogArchive(self.folder.path)
        for name in self._log_files():
            archive.move(self.folder.path / name)

        def fetch(name: str) -> None:
            with suppress(FileNotFoundError):  # a run can do without a log
                self._get(f"{LOGS}/{name}", self.folder.path / name)

        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(fetch, self.index.logs))

    def _get(self, name: str, target: Path) -> None:
        self.store.get(name, target)
        self._sent[name] = _stamp(target.stat())

    @contextmanager
    def running(self) -> Iterator[None]:
        """Upload in the background during the block, and then wait until the store has everything."""
        thread = threading.Thread(target=self._watch, name="easyr1-mirror", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._ending.set()
            log.info(f"Finishing the upload to {self.url}.")
            thread.join()
            if self._failure:
                log.warning(f"The upload is not complete, so keep this machine's disk: {self._failure}")
        if self._failure:
            raise UserError(f"The run is done, but {self.url} lacks its end. The same command uploads the rest.")

    def _watch(self) -> None:
        mirrored, synced_at, failures, last_tries = None, -LOG_SECONDS, 0, iter(RETRY_SECONDS)
        while True:
            is_last, steps = self._ending.is_set(), self.folder.steps()
            try:
                if is_last or steps != mirrored or time.monotonic() - synced_at >= LOG_SECONDS:
                    self.sync()
                    if failures:
                        log.info(f"Uploads to {self.url} work again.")
                    mirrored, synced_at, failures, self._failure = steps, time.monotonic(), 0, None
            except _TakenOver:
                self._failure = f"another process is writing this run to {self.url}."
                log.warning(f"Uploads have stopped, since {self._failure}")
                return
            except Exception as error:
                self._failure = _reason(error)
                if failures % 60 == 0:
                    log.warning(f"Cannot upload to {self.url}. Training continues, and it is retried: {self._failure}")
                failures += 1
                if not is_last:
                    self._ending.wait(RETRY_SECONDS[min(failures, len(RETRY_SECONDS)) - 1])
                elif pause := next(last_tries, None):
                    time.sleep(pause)
                else:
                    return
                continue
            if is_last:
                return
            self._ending.wait(POLL_SECONDS)

    def sync(self) -> None:
        """Upload whatever has changed, the newest checkpoint first. The logs go before it, so they reach its step."""
        self._require_no_other_writer()
        newest = None
        for step, path in reversed(step_folders(self.folder.path).items()):
            with ExitStack() as stack:
                try:  # once they are open, pruning cannot take the files from under a slow upload
                    files = {name: stack.enter_context((path / name).open("rb")) for name in _files_under(path)}
                    manifest = read_manifest(path)
                    state = migrate(path, manifest)
                    stored = StoredCheckpoint(f"{path.name}.{files_digest(manifest)}", step, list(files))
                    # A damaged checkpoint must not displace a whole one, and nor must a damaged file.
                    if stored.folder in [each.folder for each in self.index.checkpoints]:
                        files = {name: file for name, file in files.items() if name not in manifest["files"]}
                    else:
                        verify_files(path, manifest)
                except (Damaged, FileNotFoundError):  # or it was pruned meanwhile, or is another trainer's
                    continue
                if newest is None:
                    newest = step, state
                    self._send_logs()
                with ThreadPoolExecutor(_THREADS) as pool:
                    names = [f"{stored.folder}/{name}" for name in files]
                    list(pool.map(self._send_part, names, files.values()))
            self._publish(stored, *newest)
        if newest is None:
            self._send_logs()
            self._write(self.index)

    def _send_part(self, name: str, file: BinaryIO) -> None:
        stamp = _stamp(os.fstat(file.fileno()))
        if self._sent.get(name) != stamp:
            if stamp[0] < _LARGE_BYTES:
                self.store.replace(name, file)
            elif name in self._sent or self.store.size(name) != stamp[0]:  # else an earlier process has sent it
                self.store.put(name, file)
            self._sent[name] = stamp

    def _log_files(self) -> list[str]:
        tops = [path for path in sorted(self.folder.path.iterdir()) if not path.name.startswith(_NOT_LOGS)]
        nested = [f"{top.name}/{name}" for top in tops if top.is_dir() for name in _files_under(top)]
        return [top.name for top in tops if top.is_file()] + nested

    def _send_logs(self) -> None:
        def send(name: str) -> bool:
            try:
                file = (self.folder.path / name).open("rb")
            except FileNotFoundError:  # old samples are thinned out
                return False
            with file:
                if self._sent.get(f"{LOGS}/{name}") != (stamp := _stamp(os.fstat(file.fileno()))):
                    self.store.replace(f"{LOGS}/{name}", file)
                    self._sent[f"{LOGS}/{name}"] = stamp
            return True

        names = self._log_files()
        with ThreadPoolExecutor(_THREADS) as pool:
            sent = [name for name, is_there in zip(names, pool.map(send, names), strict=True) if is_there]
        self.index = dataclasses.replace(self.index, logs=sent)

    def _publish(self, stored: StoredCheckpoint, newest_step: int, state: TrainerState) -> None:
        """List an uploaded checkpoint, and prune as the run does. `state` is the newest checkpoint's."""
        # A later step is from before the run went back. It leaves the index, and its files stay.
        by_step = {each.step: each for each in [*self.index.checkpoints, stored] if each.step <= newest_step}
        best_steps = [*state.former_bests, *([state.best.step] if state.best else [])]
        surplus = surplus_steps(by_step, state.automatic_steps, self.trainer.save_limit, None)
        kept = {*(by_step.keys() - surplus), *best_steps, *self.folder.steps()}
        checkpoints = [by_step[step] for step in sorted(by_step) if step in kept]
        self._write(dataclasses.replace(self.index, checkpoints=checkpoints, best_steps=best_steps))
        for step in by_step.keys() - kept:
            self.store.remove(by_step[step].folder)

    def _write(self, index: MirrorIndex) -> None:
        index = dataclasses.replace(index, writer=self.writer)
        if index != self.found:
            self._require_no_other_writer()
            self.store.write_index(index)
            self.index = self.found = index

    def _require_no_other_writer(self) -> None:
        now = self.store.read_index()
        if now and now.writer not in (self.writer, self.found and self.found.writer):
            raise _TakenOver


def _files_under(folder: Path) -> list[str]:
    """The files in a folder and below it, without those that are still being written."""
    names = [path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file()]
    return [name for name in names if ".unfinished_" not in name and not name.endswith(".partial")]


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _reason(error: Exception) -> str:
    return scrubbed(f"{type(error).__name__}: {error}")
