import itertools
import json
import os
import shlex
from pathlib import Path

import pytest
from command_line import tileproof
from config_files import KEYS, LARGE, SMALL, entry, write

import tileproof as tp
from tileproof.planner.tools.configs import lint_configs, port_configs

H100 = "NVIDIA_H100_80GB_HBM3"


def test_only_what_does_not_fit_changes(tmp_path):
    document = {"triton_version": "3.6.0", "1": SMALL, "512": LARGE | {"SPLIT_K": 1}}
    source = write(tmp_path, H100, document)
    before = source.read_bytes()
    (file,) = port_configs(source, "l40s").files
    assert file.output == str(tmp_path / "E=8,N=3584,device_name=NVIDIA_L40S.json")
    assert [item.changes for item in file.entries] == [{}, {"num_stages": (4, 3)}]
    assert Path(file.output).read_bytes() == before.replace(b'"num_stages": 4', b'"num_stages": 3')
    assert source.read_bytes() == before
    assert "512: num_stages 4 -> 3 (needs 147,456 shared bytes" in str(file)


@pytest.mark.parametrize(("target", "rest"), [("l40s", ""), ("mi300x", ""), ("rtx4090", ",dtype=fp8_w8a8")])
def test_ported_entries_fit_and_no_change_was_needless(tmp_path, target, rest):
    rows = itertools.product((16, 96, 256), (64, 256), (16, 256), (8,), (2, 5))
    document = {str(index): entry(*row) for index, row in enumerate(rows)}
    (file,) = port_configs(write(tmp_path, H100, document, rest), target).files
    assert lint_configs(file.output)
    ported = json.loads(Path(file.output).read_text())
    undone = [
        ported[key] | {name: old[name]}
        for key, old in document.items()
        for name in KEYS
        if old[name] != ported[key][name]
    ]
    report = lint_configs(write(tmp_path / "undone", H100, dict(enumerate(undone)), rest), target=target)
    assert len(undone) > 10 and report.counts["feasible"] == 0


def test_a_file_for_the_other_project_is_one_that_it_finds_and_loads(tmp_path):
    rest = ",dtype=fp8_w8a8,block_shape=[128,128] (1)"
    source = write(tmp_path, H100, {"triton_version": "3.6.0", "1": SMALL}, rest)
    output = Path(port_configs(source, "h20", project="sglang").files[0].output)
    assert output.name == "E=8,N=3584,device_name=NVIDIA_H20,dtype=fp8_w8a8,block_shape=[128, 128].json"
    assert json.loads(output.read_text()) == {"1": SMALL}


@pytest.mark.parametrize(
    ("to", "device"),
    [
        ("mi300x", "AMD_Instinct_MI300X"),
        ("NVIDIA H100 PCIe", "NVIDIA_H100_PCIe"),
        ("h20", "NVIDIA_H20"),
        ("sm_89", "sm_89"),
    ],
)
def test_the_output_is_named_for_the_device(tmp_path, to, device):
    rest = ",dtype=fp8_w8a8,block_shape=[128, 128]_down"
    (file,) = port_configs(write(tmp_path, rest=rest), to).files
    assert Path(file.output).name == f"E=8,N=3584,device_name={device}{rest}.json"
    assert any("rename" in note for note in file.notes) == (to == "sm_89")


def test_every_gpu_is_recognised_by_the_name_that_port_gives_it(tmp_path):
    source = write(tmp_path / "in", "other", {"1": SMALL})
    for target in tp.list_targets():
        if target.arch == "sm_75":
            continue
        assert (
            lint_configs(port_configs(source, target, out=tmp_path, project="sglang").files[0].output)
            .files[0]
            .target
            == target.name
        )


def test_an_input_is_never_overwritten_under_any_of_its_names(tmp_path):
    source = write(tmp_path)
    before = source.read_bytes()
    (tmp_path / "soft.json").symlink_to(source)
    os.link(source, tmp_path / "hard.json")
    for out in (
        None,
        tmp_path,
        source,
        tmp_path / "soft.json",
        tmp_path / "hard.json",
        tmp_path / "new" / "..",
    ):
        with pytest.raises(tp.InputError, match="never overwritten"):
            port_configs(source, "l40s", out=out, overwrite=True)
    assert source.read_bytes() == before


def test_another_file_is_replaced_only_on_request(tmp_path):
    source, tuned = write(tmp_path, H100), write(tmp_path, document={"7": SMALL})
    assert port_configs(source, "l40s").status == "invalid"
    assert list(json.loads(tuned.read_text())) == ["7"]
    assert port_configs(source, "l40s", overwrite=True)
    assert list(json.loads(tuned.read_text())) == ["1", "512"]
    assert sorted(tmp_path.iterdir()) == [source, tuned]


def test_a_folder_keeps_its_layout_and_takes_the_most_similar_gpu(tmp_path):
    folder = tmp_path / "in" / "triton_3_4_0"
    write(folder, "AMD_Instinct_MI300X", {"2": SMALL})
    write(folder, H100)
    report = port_configs(tmp_path / "in", "l40s", out=tmp_path / "out")
    assert [file.status for file in report.files] == ["skipped", "feasible"]
    (written,) = (tmp_path / "out" / "triton_3_4_0").iterdir()
    assert list(json.loads(written.read_text())) == ["1", "512"]


def test_keys_are_made_what_the_launch_takes(tmp_path):
    tuned = {key: SMALL[key] for key in KEYS} | {"waves_per_eu": 0, "grf_mode": "large"}
    source = write(tmp_path, "", {"1": tuned})
    for to, options, kept in [
        ("l40s", {}, {}),
        ("mi300x", {}, {"waves_per_eu": 0}),
        ("mi355x", {"drop_amd_keys": True}, {}),
    ]:
        (file,) = port_configs(source, to, **options).files
        assert json.loads(Path(file.output).read_text()) == {"1": SMALL | kept}
        assert lint_configs(file.output)
        assert "grf_mode dropped" in str(file) and "GROUP_SIZE_M unset -> 1" in str(file)


def test_what_fits_as_it_is_launched_is_left_alone(tmp_path):
    cut = write(tmp_path, H100, {"1": entry(64, 128, 256, 4, 4)}, ",dtype=fp8_w8a8,block_shape=[128,128]")
    nulls = tmp_path / "N=64,K=512,device_name=NVIDIA_H20,dtype=fp8_w8a8_channelwise.json"
    nulls.write_text(json.dumps({"1": SMALL, "2": None}, indent=4) + "\n")
    for file in port_configs([cut, nulls], "l40s").files:
        assert Path(file.output).read_text() == Path(file.path).read_text()


@pytest.mark.parametrize(
    ("to", "vllm", "sglang"),
    [
        ("h200-nvl", "NVIDIA_H200", "NVIDIA_H200_NVL"),
        ("rx7900xtx", "AMD_Radeon_RX7900XTX", "AMD_Radeon_RX_7900_XTX"),
        ("A100 40GB", "NVIDIA_A100-SXM4-40GB", "NVIDIA_A100-SXM4-40GB"),
        ("nvidia h20 3e", "NVIDIA_H20-3e", "NVIDIA_H20-3e"),
    ],
)
def test_each_project_gets_the_name_that_it_looks_up(tmp_path, to, vllm, sglang):
    for project, device in (("vllm", vllm), ("sglang", sglang)):
        (file,) = port_configs(write(tmp_path / project), to).files
        assert Path(file.output).name == f"E=8,N=3584,device_name={device}.json"


def test_nothing_is_written_if_an_entry_cannot_be_ported(tmp_path):
    sources = [
        write(tmp_path, rest=",dtype=fp8_w8a8"),
        write(tmp_path, document={"1": SMALL, "2": entry("x")}),
    ]
    assert [file.status for file in port_configs(sources, "a100").files] == ["infeasible", "invalid"]
    assert sorted(tmp_path.iterdir()) == sorted(sources)


def test_the_commands_exit_with_the_answer(tmp_path):
    path, broken = write(tmp_path), write(tmp_path, "NVIDIA_L4", {"1": None})
    for arguments, code, status in [
        (["lint", path, "-t", "a100"], 0, "feasible"),
        (["lint", path], 1, "infeasible"),
        (["lint", broken], 2, "invalid"),
        (["lint", write(tmp_path, "unheard_of")], 3, "unknown"),
        (["port", path, "--to", "mi300x", "--output", tmp_path / "ported.json"], 0, "feasible"),
    ]:
        done = tileproof(shlex.join([*map(str, arguments), "--json"]))
        assert (done.code, done.json["status"]) == (code, status)


def test_a_files_name_does_not_drive_the_terminal(tmp_path):
    write(tmp_path, rest=",note=\x1b]0;title\x07")
    for command in ("lint", "port --to a10"):
        assert "note=?]0;title?" in tileproof(f"{command} {tmp_path}").out


def test_block_sizes_under_any_key_are_checked_and_ported(tmp_path):
    source = write(tmp_path, document={"1": SMALL, "default": entry(48, 64, 64), "meta": {"by": "me"}})
    assert "default (48x64x64" in str(lint_configs(source))
    assert "not batch sizes: default, meta" in str(lint_configs(source))
    assert "BLOCK_SIZE_M = 48 is not a power of two" in str(lint_configs(source))
    assert [bool(item.changes) for item in port_configs(source, "a10").files[0].entries] == [False, True]


@pytest.mark.parametrize("stray", [{"default": SMALL}, {"_comment": "tuned"}, {"": 1}, {"1.5": SMALL}])
def test_a_key_that_the_loader_cannot_read_fails_and_is_never_written(tmp_path, stray):
    source = write(tmp_path, document={"1": SMALL, "+2": SMALL, **stray})
    assert lint_configs(source).status == "infeasible"
    assert "1 file cannot be loaded" in str(lint_configs(source))
    (file,) = port_configs(source, "a10").files
    assert "they are dropped" in str(file) and lint_configs(file.output)
    assert {int(key): value for key, value in json.loads(Path(file.output).read_text()).items()} == {
        1: SMALL,
        2: SMALL,
    }


def test_a_file_with_no_batch_size_is_not_ported(tmp_path):
    (file,) = port_configs(write(tmp_path, document={"default": SMALL}), "a10").files
    assert (file.status, file.output) == ("infeasible", None)


def test_overwriting_a_link_spares_the_file_behind_it(tmp_path):
    source, other = write(tmp_path, H100), write(tmp_path, "NVIDIA_L40", {"7": SMALL})
    (tmp_path / other.name.replace("L40", "L40S")).symlink_to(other)
    assert port_configs(source, "l40s", overwrite=True)
    assert list(json.loads(other.read_text())) == ["7"]
