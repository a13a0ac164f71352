"""A plan's JSON form and its text."""

import json
import os
import pickle
from pathlib import Path

import pytest
from command_line import tileproof

import tileproof as tp
from tileproof.planner.search.plans import stored

VERSION_1 = Path(__file__).with_name("plan-version-1.json")


@pytest.fixture(scope="module")
def plan():
    op = tp.Matmul(m=tp.Range(1, 300), n=512, k=512, dtype="f16", bias=True)
    return tp.plan(op, ["l40s", "a100"], where={"tile_m": 64, "tile_n": 64, "tile_k": 64})


def test_every_kind_of_plan_survives_json_and_pickle(plan):
    attention = tp.Attention(batch=1, heads=8, seq_q=512, seq_kv=512, head_dim=64, dtype="f16", causal=True)
    scaled = tp.ScaledMatmul(m=256, n=256, k=512, dtype="mxfp4")
    for each in (plan, tp.plan(attention, "h100"), tp.plan(scaled, "mi355x")):
        again = tp.Plan.from_json(each.to_json())
        assert again == each == pickle.loads(pickle.dumps(each))
        assert (hash(again), again.to_json(), str(again)) == (hash(each), each.to_json(), str(each))


def test_a_version_1_file_opens_whole_and_still_lowers():
    """The file was written by the first release. Never rewrite it: add a migration instead."""
    plan, written = tp.Plan.load(VERSION_1), json.loads(VERSION_1.read_text())
    assert plan.op == tp.Matmul(m=1000, n=768, k=512, dtype="bf16", b_layout="nk")
    assert plan.target.name == "lab-gpu"  # not a built-in one, and its file is gone
    assert (plan.status, plan.predicted_us) == ("optimal", written["predicted_us"])
    assert plan.schedule.tile_m == written["schedule"]["tile_m"]
    assert plan.resources.shared_bytes == written["resources"]["shared_bytes"]
    assert "__global__" in tp.lower(plan).source


def test_older_versions_go_through_each_migration(plan, monkeypatch):
    text = json.dumps(json.loads(plan.to_json()) | {"format_version": 1})
    monkeypatch.setattr(stored, "FORMAT_VERSION", 3)
    for version in (1, 2):
        step = {
            version: lambda old, version=version: old | {"warnings": [*old["warnings"], f"from {version}"]}
        }
        monkeypatch.setattr(stored, "MIGRATIONS", stored.MIGRATIONS | step)
    assert tp.Plan.from_json(text).warnings[-2:] == ("from 1", "from 2")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_files_as_editors_save_them(plan, tmp_path, encoding):
    text = plan.to_json().replace("\n", "\r\n")
    (tmp_path / "plan.json").write_bytes(text.encode(encoding))
    assert tp.Plan.load(tmp_path / "plan.json") == tp.Plan.from_json("\ufeff" + text) == plan


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda d: d.update(format_version=99), "newer tileproof"),
        (lambda d: d.update(format_version="1"), "format_version"),
        (lambda d: d.pop("format"), "not a plan"),
        (lambda d: d.pop("resources"), "resources"),
        (lambda d: d.update(status="great"), "status"),
        (lambda d: d.update(predicted_us=float("nan")), "predicted_us"),
        (lambda d: d.update(targets=[]), "targets"),
        (lambda d: d["op"].update(n=0), "n must be from 1"),
        (lambda d: d["op"].update(kind="conv"), "kind"),
        (lambda d: d["schedule"].update(tile_m=1.5), "schedule.tile_m"),
        (lambda d: d["resources"].update(grid=[1, 1]), "resources.grid"),
        (lambda d: d["targets"][0].pop("limits"), "limits"),
    ],
)
def test_damage_is_named(plan, damage, words):
    document = json.loads(plan.to_json())
    damage(document)
    with pytest.raises(tp.InputError, match=words):
        tp.Plan.from_json(json.dumps(document))


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": ', b"\xff\x00\xfe", "[" * 100_000, None], ids=range(6)
)
def test_what_is_not_a_plan_is_refused(text):
    with pytest.raises(tp.InputError):
        tp.Plan.from_json(text)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda schedule: schedule.pop("tile_k"), "tile_k"),
        (lambda schedule: schedule.update(tile_m="128"), "tile_m"),
        (lambda schedule: schedule.update(tile_m=0), "tile_m"),
        (lambda schedule: schedule.update(instruction="mma_1x1x1"), "instruction"),
    ],
)
def test_a_schedule_that_does_not_fit_its_model_is_refused(plan, damage, words):
    document = json.loads(plan.to_json())
    damage(document["schedule"])
    with pytest.raises(tp.InputError, match=words):
        tp.Plan.from_json(json.dumps(document))


def test_a_plan_whose_gpu_was_edited_says_so(plan, tmp_path):
    document = json.loads(plan.to_json())
    document["targets"][0]["limits"].update(shared_per_block=10**6, shared_per_sm=2 * 10**6)
    (tmp_path / "plan.json").write_text(json.dumps(document))
    words = "l40s differs from the built-in one in shared_per_block, shared_per_sm"
    assert words in str(tp.Plan.load(tmp_path / "plan.json")) and "differs" not in str(plan)
    assert words in tileproof(f"check {tmp_path / 'plan.json'}").err


def test_file_errors_name_the_file(plan, tmp_path):
    with pytest.raises(tp.InputError, match=r"cannot read .*absent\.json"):
        tp.Plan.load(tmp_path / "absent.json")
    with pytest.raises(tp.InputError, match="cannot write"):
        plan.save(tmp_path / "absent" / "plan.json")


def test_a_failed_save_leaves_the_old_file(plan, tmp_path, monkeypatch):
    path = tmp_path / "plan.json"
    path.write_text("old")

    def disk_full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(tp.InputError, match="No space"):
        patch.setattr(os, "fsync", disk_full)
        plan.save(path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("plan.json", "old")]
    plan.save(path)
    assert tp.Plan.load(path) == plan


def test_a_plan_says_when_its_target_is_uncalibrated():
    from tileproof.targets.target import Calibration

    op, target = tp.Matmul(m=256, n=256, k=256, dtype="f16"), tp.get_target("a100")
    for calibration in (None, Calibration(device="A100", constants={})):
        plan = tp.plan(op, target.model_copy(update={"calibration": calibration}))
        assert plan.calibrated == json.loads(plan.to_json())["calibrated"] == (calibration is not None)
        assert ("uncalibrated" in str(plan)) == (calibration is None)
