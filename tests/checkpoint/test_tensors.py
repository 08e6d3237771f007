import enum
import errno
import json
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from easyr1.checkpoint.tensors import finish_save, load, read_model_tensors, start_save, stored_names
from easyr1.messages import UserError
from tests.checkpoint.support import Trap

needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


@pytest.mark.parametrize(("writers", "readers"), [(3, 3), (3, 4), (3, 1), (4, 4), (4, 1), (1, 1)])
def test_any_rank_count_loads_what_was_there_when_the_save_started(written, writers, readers):
    saved = torch.load(written / f"saved_{writers}_rank_0.pt")
    assert all(tensor.any() for name, tensor in saved.items() if "experts" in name)
    for rank in range(readers):
        loaded = torch.load(written / f"loaded_{writers}_on_{readers}_rank_{rank}.pt")
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


@pytest.mark.parametrize("writers", [1, 3, 4])
def test_a_process_without_a_group_reads_it_both_ways(written, writers):
    saved, folder = torch.load(written / f"saved_{writers}_rank_0.pt"), written / f"ours_{writers}/actor"
    state = {name: torch.zeros_like(tensor) for name, tensor in saved.items()}
    load(state, folder, None)
    torch.testing.assert_close(state, saved, rtol=0, atol=0)
    assert stored_names(folder) == set(saved)
    streamed = {f"model.{name}": weight.load() for name, weight in read_model_tensors(folder).items()}
    expected = {name: tensor for name, tensor in saved.items() if name.startswith("model.")}
    torch.testing.assert_close(streamed, expected, rtol=0, atol=0)


def test_replicas_are_stored_once(written):
    sizes = {n: sum(path.stat().st_size for path in (written / f"ours_{n}/actor").glob("*.distcp")) for n in (1, 4)}
    assert sizes[4] < 1.2 * sizes[1]


@needs_full_device
def test_a_full_disk_on_one_rank_is_an_error_on_every_rank_and_the_next_save_works(written):
    for rank in range(3):
        assert json.loads((written / f"full_rank_{rank}.json").read_text()) == ["OSError", errno.ENOSPC]
    assert not (written / "full/.metadata").exists()
    assert "frozen" in stored_names(written / "after_full")


@needs_full_device
@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata.tmp"])
@pytest.mark.parametrize("elements", [1, 10**6])
def test_a_full_disk_is_an_error_without_a_group(tmp_path, file, elements):
    (tmp_path / file).symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space left"):
        finish_save(start_save({"w": torch.ones(elements)}, tmp_path, None))


def test_torch_reads_the_format_and_a_view_does_not_drag_its_storage_along(tmp_path):
    view = torch.arange(10**6).view(1000, 1000)[:2, :3].T
    start_save({"w": view}, tmp_path, None).result()
    state = {"w": torch.zeros(3, 2, dtype=torch.int64)}
    dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    assert state["w"].tolist() == [[0, 1000], [1, 1001], [2, 1002]]
    assert (tmp_path / "__0_0.distcp").stat().st_size < 5000


@pytest.mark.parametrize(("name", "problem"), [("other", "does not hold it"), ("w", r"holds it as \[3\]")])
def test_a_mismatch_is_named_before_anything_is_loaded(tmp_path, name, problem):
    start_save({"first": torch.ones(1), "w": torch.ones(3)}, tmp_path, None).result()
    state = {"first": torch.zeros(1), name: torch.zeros(4)}
    with pytest.raises(UserError, match=f"needs {name} of shape .*{problem}"):
        load(state, tmp_path, None)
    assert not state["first"].any()


def test_metadata_cannot_run_code(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    with pytest.raises(UserError, match="mkdir, which is not allowed"):
        load({}, tmp_path, None)
    assert not (tmp_path / "ran").exists()


def test_metadata_of_debian_12s_python_opens_and_reaches_no_other_attribute(tmp_path, monkeypatch):
    """Python 3.11.2 pickles an enum's member as `getattr(its class, its name)`."""
    monkeypatch.setattr(enum.Enum, "__reduce_ex__", lambda member, _: (getattr, (type(member), member.name)))
    start_save({"w": torch.ones(3)}, tmp_path, None).result()
    state = {"w": torch.zeros(3)}
    load(state, tmp_path, None)
    metadata = (tmp_path / ".metadata").read_bytes()
    assert b"getattr" in metadata and state["w"].tolist() == [1, 1, 1]
    other = b"__init_subclass__".ljust(len(b"TORCH_CONTIGUOUS_FORMAT"))
    (tmp_path / ".metadata").write_bytes(metadata.replace(b"TORCH_CONTIGUOUS_FORMAT", other))
    with pytest.raises(UserError, match=r"attribute __init_subclass__ *, which is not allowed"):
        load(state, tmp_path, None)


def test_a_chunk_cannot_run_code_in_an_export(tmp_path):
    start_save({"model.w": torch.ones(3000)}, tmp_path, None).result()
    torch.save(Trap(tmp_path / "ran"), tmp_path / "trap.pt")
    chunk = tmp_path / "__0_0.distcp"
    chunk.write_bytes((tmp_path / "trap.pt").read_bytes().ljust(chunk.stat().st_size, b"\0"))
    with pytest.raises(UserError, match=r"is damaged: __0_0\.distcp"):
        read_model_tensors(tmp_path)["w"].load()
    assert not (tmp_path / "ran").exists()


def test_items_that_are_not_tensors_are_refused(tmp_path):
    dcp.save({"w": Trap(tmp_path / "ran")}, checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(UserError, match="not tensors"):
        load({"w": torch.zeros(1)}, tmp_path, None)
    assert not (tmp_path / "ran").exists()
