"""Emitted launchers are built by nvcc into one program, which checks its own results."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from command_line import SMALL, tileproof
from small_kernels import first_column, scale_and_shift, scale_and_shift_model

import tileproof as tp
from tileproof.planner.runtime import driver

SUPPORT = Path(__file__).parents[2] / "support"
HOPPER = {
    "instruction": "wgmma_64x64x16",
    "load_a": "tma",
    "load_b": "tma",
    "tile_m": 64,
    "tile_n": 64,
    "tile_k": 64,
}


def build(folder, target, where, *options):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    op = tp.Matmul(m=tp.Range(1, 100), n=80, k=128, dtype="bf16", out_dtype="f32", b_layout="nk")
    table = tp.dispatch(
        op, target, where=[where, "split_k == (2 if m <= 64 else 1)", "cluster_k == 1"], solves=2, within=1
    )
    assert len(table.plans) == 2
    kernels = {
        "ranged": tp.lower(table),
        "fixed": tp.lower(tp.plan(op.at({"m": 72}), target, where={**where, "split_k": 2, "cluster_k": 1})),
        "scalars": scale_and_shift(),
        "strided": first_column(),
    }
    for name, kernel in kernels.items():
        tp.emit(kernel, name).save(folder / f"{name}.cu", folder / f"{name}.h")
    (folder / "both.cu").write_text('#include "fixed.cu"\n#include "scalars.cu"\n#include "strided.cu"\n')
    sources = "ranged.cu", "both.cu", SUPPORT / "launchers.cpp"
    done = subprocess.run(["nvcc", "-I.", *sources, *options], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return kernels


def test_launchers_link_together_and_launch_what_python_would(fake_gpu, fake_library, tmp_path):
    linked = "-cudart=none", SUPPORT / "fake_runtime.cpp", f"-Xlinker={fake_library._name},-Bsymbolic"
    shared = "-shared", "-Xcompiler=-fPIC", "-o", "program.so", "-gencode=arch=compute_90a,code=compute_90a"
    kernels, run = build(tmp_path, "h100", HOPPER, *linked, *shared), fake_gpu._run

    def run_mangled(symbol, *launch):
        name, region, length, rest = re.search(
            r"([a-z]+)_parts6device8region_(\d)(\d+)(\w+)", symbol
        ).groups()
        fake_gpu.watch(kernels[name].kernels[int(region)] if name == "ranged" else kernels[name])
        run(rest[: int(length)], *launch)

    fake_gpu._run, fake_gpu.kernel = run_mangled, kernels["fixed"]
    with driver.get_device().current():
        assert ctypes.CDLL(str(tmp_path / "program.so")).run() == 0
    emitted, fake_gpu._run = fake_gpu.launches[-2:], run
    fake_gpu.watch(kernels["fixed"])(**kernels["fixed"].plan.op.random_inputs())
    shapes = [
        [(x.name, x.grid, x.block, x.shared_bytes, x.overlaps) for x in each]
        for each in (emitted, fake_gpu.launches[-2:])
    ]
    assert shapes[0] == shapes[1]


@pytest.mark.gpu
def test_a_program_with_several_launchers_gives_right_results(tmp_path):
    sm = driver.get_device().sm
    arch = f"{sm}{'a' * (sm == 90)}"
    build(
        tmp_path,
        f"sm_{sm}",
        HOPPER if sm == 90 else {},
        f"-gencode=arch=compute_{arch},code=sm_{arch}",
        "-o",
        "program",
    )
    assert subprocess.run([tmp_path / "program"]).returncode == 0


@pytest.mark.parametrize("name", ["", "a b", "9lives", "int", "cudaMalloc", "x;y", None])
def test_a_name_must_be_a_free_c_identifier(name):
    with pytest.raises(tp.InputError, match="name"):
        tp.emit(scale_and_shift(), name)


def test_the_command_names_a_launcher_and_keeps_its_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = scale_and_shift_model()
    tp.dispatch(model, "h100").save("table.json")
    assert tileproof("emit table.json -o up-proj.cu --header up.h").code == 0
    declared = "cudaError_t up_proj(const void* x, void* scaled, void* shifted, long long n, float alpha,"
    assert declared in Path("up.h").read_text() and declared in Path("up-proj.cu").read_text()
    assert "is an input" in tileproof("emit table.json --header table.json").err
    assert "takes no --target" in tileproof("emit table.json -t a100").err
    assert "no C++ launcher" in tileproof(f"emit {SMALL} -t gfx942 --name f").err
