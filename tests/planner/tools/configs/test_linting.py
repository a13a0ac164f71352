import contextlib
import json
import os

import pytest
from config_files import KEYS, LARGE, SMALL, entry, write

import tileproof as tp
from tileproof.planner.tools.configs import files, lint_configs

SGLANG_BLOCKS = "dtype=fp8_w8a8,block_shape=[128, 128]"


def statuses(report):
    return [item.status for file in report.files for item in file.entries]


@pytest.mark.parametrize(
    ("device", "rest", "target", "status", "shared"),
    [
        ("NVIDIA_L40S", "", "l40s", "infeasible", 147_456),
        ("NVIDIA_L40S", ",dtype=fp8_w8a8", "l40s", "feasible", 73_728),
        ("NVIDIA A100-SXM4-80GB", "", "a100", "feasible", 147_456),
        ("NVIDIA_A100-SXM4-80GB", ",dtype=float32", "a100", "infeasible", 294_912),
        ("NVIDIA_H100_80GB_HBM3", "_down", "h100", "feasible", 196_608),
        ("NVIDIA_H20-3e", ",dtype=fp8_w8a8,block_shape=[128, 128]_down", "h20-3e", "feasible", 98_304),
        ("NVIDIA_H200", ",dtype=int8_w8a8,per_channel_quant=True (1)", "h200", "feasible", 98_304),
        ("AMD_Instinct_MI325X", "", "mi325x", "infeasible", 147_456),
    ],
)
def test_the_name_gives_the_target_and_the_type(tmp_path, device, rest, target, status, shared):
    (file,) = lint_configs(write(tmp_path, device, {"512": LARGE}, rest)).files
    assert (file.target, file.status, file.entries[0].least_shared_bytes) == (target, status, shared)


def test_a_report_names_the_entry_and_its_figures(tmp_path):
    report = lint_configs(
        write(tmp_path, document={"triton_version": "3.4.0", "1": SMALL, "512": LARGE}), lowering="triton-3.6"
    )
    assert not report
    assert str(report).splitlines()[1:] == [
        "  512 (128x256x64, 8 warps, 4 stages): infeasible: needs 147,456 shared bytes, the limit is 101,376",
        "  note: it was tuned with Triton 3.4.0, which may allocate differently from 3.6",
        "2 entries in 1 file [triton-3.6]: 1 feasible, 1 infeasible",
    ]
    stored = json.loads(json.dumps(report.to_dict()))["files"][0]["entries"][1]
    assert (stored["exact"], stored["broken"][0]["available"]) == (True, 101_376)


def test_lint_agrees_with_check(tmp_path):
    rows = [(m, 128, k, warps, 4) for m in (16, 96, 256) for k in (8, 64, 256) for warps in (2, 8, 64)]
    path = write(tmp_path, "NVIDIA_H200", {str(index): entry(*row) for index, row in enumerate(rows)})
    op, fields = (
        tp.Matmul(m=4096, n=4096, k=4096, dtype="bf16", b_layout="nk"),
        ("tile_m", "tile_n", "tile_k", "warps", "stages"),
    )
    checked = [
        tp.check(op, "h200", dict(zip(fields, row, strict=True)), lowering="triton").status for row in rows
    ]
    assert statuses(lint_configs(path)) == checked
    assert set(checked) == {"feasible", "infeasible"}


@pytest.mark.parametrize(
    ("device", "rest", "config", "status"),
    [
        ("NVIDIA_L40S", "", entry(128, 128, 128), "infeasible"),  # three stages by default
        ("AMD_Instinct_MI300X", "", entry(128, 128, 128), "feasible"),  # and two on AMD
        ("AMD_Instinct_MI300X", "", entry(256, 256, 128, 8, 0, waves_per_eu=2), "feasible"),
        ("NVIDIA_L40S", ",dtype=int4_w4a16", entry(64, SPLIT_K=1), "feasible"),
        ("NVIDIA_L40S", "", entry(64), "infeasible"),
        ("NVIDIA_L40S", "", entry(16, 16, 2**40, 4, 2), "infeasible"),
        ("NVIDIA_H200", "", entry(16, 16, 32, 4, 1000), "unknown"),
        ("NVIDIA_A100-SXM4-80GB", ",dtype=fp8_w8a8", SMALL, "infeasible"),
        ("NVIDIA_L40S", ",dtype=fp8_w8a8,block_shape=[128,128]", entry(128, 128, 256, 8, 3), "feasible"),
        ("NVIDIA_L40S", ",dtype=fp8_w8a8,block_shape=[128, 128]", entry(128, 128, 256, 8, 3), "infeasible"),
        ("NVIDIA_H200", "", SMALL | {"num_ctas": 2}, "unknown"),
        ("NVIDIA_H200", ",dtype=fp8_w8a8,block_shape=[128,128]_down", {"USE_TMA": False}, "skipped"),
        ("NVIDIA_L40S", ",dtype=fp8_w8a8,block_shape=[128,128]", entry(128, 128, 256, 8, 5), "infeasible"),
        *(
            ("NVIDIA_L40S", "", bad, "invalid")
            for bad in (entry("64"), entry(True), entry(0), entry(1.5), [], None)
        ),
    ],
)
def test_entries_as_they_come(tmp_path, device, rest, config, status):
    assert statuses(lint_configs(write(tmp_path, device, {"8": config}, rest))) == [status]


@pytest.mark.parametrize(
    ("name", "config", "words"),
    [
        ("E=8,N=64,device_name=NVIDIA_L4", SMALL | {"grf_mode": "large"}, "vLLM's launch refuses grf_mode"),
        ("E=8,N=64,device_name=NVIDIA_L4", SMALL | {"waves_per_eu": 0}, "refuses waves_per_eu"),
        ("E=8,N=64,device_name=NVIDIA_L4", SMALL | {"num_ctas": 2}, "refuses num_ctas"),
        ("E=8,N=64,device_name=NVIDIA_L4", dict(zip(KEYS, (16, 64, 64), strict=False)), "needs GROUP_SIZE_M"),
        ("vllm/E=8,N=64,device_name=NVIDIA_L4,dtype=int4_w4a16", SMALL, "needs SPLIT_K"),
        ("triton_3_8_0/E=8,N=64,device_name=NVIDIA_L4", SMALL | {"SPLIT_K": 1}, "SGLang's launch refuses"),
        (f"N=64,K=512,device_name=NVIDIA_B200,{SGLANG_BLOCKS}", SMALL | {"SWAP_AB": True}, "refuses SWAP_AB"),
        (f"N=64,K=512,device_name=NVIDIA_H200,{SGLANG_BLOCKS}", SMALL | {"SWAP_AB": True, "SPLIT_K": 4}, ""),
        (f"N=64,K=512,device_name=NVIDIA_H200,{SGLANG_BLOCKS}", SMALL | {"SPLIT_K": 3}, "refuses SPLIT_K"),
        ("E=8,N=64,device_name=AMD_Instinct_MI300X", SMALL | {"waves_per_eu": 0, "kpack": 2}, ""),
        ("N=64,K=512,device_name=NVIDIA_H20,dtype=fp8_w8a8_channelwise", None, ""),
    ],
)
def test_keys_that_a_launch_refuses_or_needs(tmp_path, name, config, words):
    path = tmp_path / f"{name}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"1": config}))
    report = lint_configs(path)
    assert report.status == ("infeasible" if words else "feasible") and words in str(report)


def test_few_rows_of_fp8_are_swapped_on_hopper_and_take_a_buffer_more(tmp_path):
    path = write(tmp_path, "NVIDIA_H200", {"1": entry(16, 256, 256, 4, 4)}, ",dtype=fp8_w8a8")
    (swapped,), (plain,) = (lint_configs(path, target=gpu).files[0].entries for gpu in ("h200", "b200"))
    assert (swapped.status, swapped.least_shared_bytes) == ("infeasible", 278_528)
    assert (plain.status, plain.least_shared_bytes) == ("feasible", 208_896)


def test_the_version_is_named_and_decides(tmp_path):
    path = write(tmp_path, "AMD_Instinct_MI355_OAM", {"1": entry(128, 256, 128, 8, 2)})
    reports = [lint_configs(path, lowering=version) for version in ("triton-3.7", "3.8.0")]
    assert [(item.lowering, item.status) for item in reports] == [
        ("triton-3.7", "feasible"),
        ("triton-3.8", "infeasible"),
    ]


def test_configs_of_other_kernels_and_vendors_do_not_fail_a_folder(tmp_path):
    write(tmp_path, document={"1": SMALL})
    write(tmp_path, "Intel(R)_Arc(TM)_Pro_B60_Graphics")
    other = tmp_path / "headdim=64,dstate=128,device_name=NVIDIA_B200.json"
    other.write_text('{"1": {"BLOCK_SIZE_M": 4, "num_warps": 1}}')
    assert lint_configs(tmp_path).status == "feasible" and "2 files not checked" in str(
        lint_configs(tmp_path)
    )
    assert lint_configs(other).status == "unknown"


def test_unknown_devices_and_types_can_be_overridden(tmp_path):
    nameless = write(tmp_path).rename(tmp_path / "tuned.json")
    for path in (
        write(tmp_path, "Intel(R)_Arc(TM)_Pro_B60_Graphics"),
        write(tmp_path, rest=",dtype=mxfp4_w4a4"),
        nameless,
    ):
        assert lint_configs(path).status == "unknown"
        assert lint_configs(path, target="H800", dtype="bfloat16").status == "feasible"


def test_a_folder_goes_on_past_bad_files(tmp_path):
    write(tmp_path / "triton_3_1_0", document={"1": SMALL})
    write(tmp_path, "NVIDIA_H200").write_text('{"1": {')
    (tmp_path / "package.json").write_text("{}")
    os.mkfifo(tmp_path / "pipe.json")
    report = lint_configs([tmp_path, tmp_path / "triton_3_1_0"])
    assert [file.status for file in report.files] == ["invalid", "skipped", "invalid", "feasible"]
    assert "line 1, column 8" in report.files[0].reason


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [("utf-8", ""), ("utf-8-sig", "byte-order"), ("utf-16", "UTF-16"), ("utf-16-le", "UTF-16")],
)
def test_a_file_saved_on_windows_passes_only_if_the_servers_can_load_it(tmp_path, encoding, cause):
    path = write(tmp_path, document={"1": SMALL})
    (clean,) = lint_configs(path).files
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    with pytest.raises(ValueError, match=r"BOM|decode|Expecting") if cause else contextlib.nullcontext():
        json.loads(path.read_text("utf-8"))
    (file,) = lint_configs(path).files
    assert file.entries == clean.entries and cause in file.reason
    assert file.status == ("infeasible" if cause else "feasible")
    (ported,) = tp.port_configs(path, "h100").files
    assert lint_configs(ported.output) and cause in "".join(ported.notes)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not JSON"),
        (b"[" * 10**5, "nested"),
        (b"\xff\x80{", "not text"),
        (b"[1]", "no entry"),
        (b" " * 2**23, "4 MiB"),
    ],
    ids=range(5),
)
def test_an_unreadable_file_is_invalid(tmp_path, data, cause):
    path = write(tmp_path)
    path.write_bytes(data)
    (file,) = lint_configs(path).files
    assert file.status == "invalid" and cause in file.reason


def test_bad_arguments_are_named(tmp_path, monkeypatch):
    for paths, options, cause in [
        (tmp_path / "absent", {}, "does not exist"),
        (tmp_path, {}, "no .json"),
        (7, {}, "path"),
        (tmp_path, {"target": "h1000"}, "did you mean"),
        (tmp_path, {"dtype": "fp8_w8a9"}, "did you mean"),
    ]:
        with pytest.raises(tp.InputError, match=cause):
            lint_configs(paths, **options)
    monkeypatch.setattr(files, "MAX_FILES", 1)
    with pytest.raises(tp.InputError, match="limit"):
        lint_configs([write(tmp_path), write(tmp_path, "NVIDIA_L4")])
