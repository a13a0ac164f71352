import codecs

import pytest

from tileproof import InputError, Matmul, get_target, list_targets, plan
from tileproof.targets import architecture_of, device_name, to_toml
from tileproof.targets.files import leaves
from tileproof.targets.loader import filled_sms

SMALL = 'extends = "l40s"\nsm_count = 20\n\n[limits]\nshared_per_block = 49152  # für den Test\n'


def load(tmp_path, text, name="mine.toml"):
    path = tmp_path / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return get_target(str(path))


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("H100", "h100"),
        (" NVIDIA H100 80GB HBM3 ", "h100"),
        ("h100-sxm5-80gb", "h100"),
        ("NVIDIA_L40S", "l40s"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("A100 80GB", "a100"),
        ("NVIDIA A100 80 GB PCIe", "a100-pcie"),
        ("A100 40GB PCIe", "a100-pcie-40gb"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("H20", "h20"),
        ("H20 141GB", "h20-3e"),
        ("L40S 48GB", "l40s"),
        ("Orin", "sm_87"),
        ("NVIDIA_RTX_PRO_6000_Blackwell_Server_Edition", "rtx-pro-6000-server"),
        ("AMD_Instinct_MI325_OAM", "mi325x"),
        ("AMD_Radeon_RX7900XTX", "rx7900xtx"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("AMD_Instinct_MI300X", "mi300x"),
        ("AMD Instinct MI250X/MI250", "mi250x"),
        ("AMD Radeon(TM) RX 7900 XTX", "rx7900xtx"),
        ("sm90", "sm_90"),
        ("SM_90a", "sm_90"),
        ("compute_89", "sm_89"),
        ("gfx90a", "gfx90a"),
        ("gfx942:sramecc+:xnack-", "gfx942"),
    ],
)
def test_usual_spellings(spelling, name):
    assert get_target(spelling).name == name


def test_no_gpu_is_taken_for_another():
    for gpu in list_targets():
        for spelling in (gpu.name, device_name(gpu) or gpu.name, *gpu.aliases):
            assert get_target(spelling) == gpu, spelling


def test_an_architecture_has_the_limits_of_each_of_its_gpus():
    for gpu in list_targets():
        assert get_target(gpu.arch).limits == gpu.limits


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("h1000", "did you mean 'h100'"),
        ("H800 NVL", "did you mean 'h800'"),
        ("NVIDIA L40Z", "did you mean 'l40"),
        ("NVIDIA H100 96GB", "limits of sm_90"),
        ("Jetson AGX Orin 32GB", "limits of sm_87"),
        ("NVIDIA GH200 480GB", "limits of sm_90"),
        ("nvidia", "choose from"),
        ("", "choose from"),
        ("missing.toml", "missing.toml: cannot read it"),
        ("nul\0.toml", "cannot read it"),
        (None, "not None"),
    ],
)
def test_unknown_targets(given, words):
    with pytest.raises(InputError, match=words):
        get_target(given)


def test_architecture_of_gpus_that_are_not_built_in():
    found = [architecture_of(name) for name in ("NVIDIA_H20", "NVIDIA_A10G", "AMD_Instinct_MI325X", "TPU")]
    assert found == ["sm_90", "sm_86", "gfx942", None]
    assert architecture_of("AMD_Instinct_MI325_OAM") == "gfx942"
    for edition in ("Server", "Workstation", "Max-Q_Workstation"):
        assert architecture_of(f"NVIDIA_RTX_PRO_6000_Blackwell_{edition}_Edition") == "sm_120"


@pytest.mark.parametrize("target", list_targets(), ids=lambda target: target.name)
def test_builtin_targets_cite_every_figure_and_survive_writing(target, tmp_path):
    for key, _ in leaves(target.model_dump(include={"sm_count", "limits", "rates", "instruction_sets"})):
        assert any(key == cited or key.startswith(f"{cited}.") for cited in target.sources), key
    assert load(tmp_path, to_toml(target)) == target


def test_a_file_changes_only_what_it_names(tmp_path):
    mine, base = load(tmp_path, SMALL), get_target("l40s")
    assert (mine.name, mine.sm_count, mine.rates) == ("mine", 20, base.rates)
    assert mine.limits == base.limits.model_copy(update={"shared_per_block": 49152})
    assert mine.sources["sm_count"] != base.sources["sm_count"]


def test_files_extend_files_and_are_read_afresh(tmp_path):
    load(tmp_path, SMALL, "base.toml")
    assert load(tmp_path, 'extends = "base.toml"').sm_count == 20
    changed = load(tmp_path, 'extends = "base.toml"\n[rates.macs_per_sm_clock]\nfp16 = 7')
    assert (changed.rates.macs_per_sm_clock["f16"], changed.rates.macs_per_sm_clock["i8"]) == (7, 1024)


def test_a_calibration_is_inherited_only_with_the_rates_it_was_fitted_at(tmp_path):
    fitted = 'extends = "a100"\n[calibration]\ndevice = "A100 \\"x\\""\nconstants = { launch = 1e-7 }'
    base = load(tmp_path, fitted, "base.toml")
    assert load(tmp_path, to_toml(base)) == base
    assert load(tmp_path, 'extends = "base.toml"').calibration == base.calibration
    assert load(tmp_path, 'extends = "base.toml"\nsm_count = 54').calibration is None


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + SMALL.encode(),
        SMALL.encode("utf-16"),
        *(SMALL.replace("\n", end) for end in ("\r\n", "\r")),
    ],
)
def test_files_as_other_editors_save_them(saved, tmp_path):
    assert load(tmp_path, saved) == load(tmp_path, SMALL)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "lacks vendor, arch"),
        ("sm_count = = 3", "not valid TOML.*line 1"),
        (SMALL.encode("latin-1"), "line 5 is not UTF-8"),
        ("format_version = 2\nnew_key = 1", "format_version is 2"),
        ('extends = "mine.toml"', "extends itself"),
        ('extends = "l4os"', "did you mean 'l4"),
        ("extends = [1]", "one name or path"),
        ('extend = "l4"', "did you mean 'extends'"),
        (SMALL + "shared_per_blok = 1", "did you mean 'shared_per_block'"),
        (SMALL + "clock_mhz = 1", r"belongs under \[rates\]"),
        (SMALL.replace("20", "0"), "sm_count = 0"),
        (SMALL.replace("20", "true"), "sm_count = True"),
        (SMALL.replace("49152", "200000"), "more than shared_per_sm"),
        ('extends = "l4"\nlimits = 3', "limits = 3"),
        ('extends = "l4"\narch = "gfx942"', "written like sm_90"),
        ('extends = "l4"\nwarp_size = 64', "does not run at warp_size = 64"),
        ('extends = "l4"\ninstruction_sets = ["wgma"]', "did you mean 'wgmma'"),
        ('extends = "l4"\ninstruction_sets = ["wmma_rdna3"]', "sm_89 does not have wmma_rdna3"),
        ('extends = "l4"\ninstruction_sets = ["wgmma", "mma"]', "sm_89 does not have wgmma;"),
        ('extends = "a10"\nfeatures = ["cp_async", "tma"]', "sm_86 does not have tma;"),
        ('extends = "a10"\narch = "sm_75"\ninstruction_sets = ["fma"]', "sm_75 does not have cp_async"),
        ('extends = "mi300x"\narch = "gfx950"', "gfx950 does not have mfma_cdna3"),
        ('extends = "t4"\narch = "sm_89"\ninstruction_sets = ["mma_fp8"]', "lacks e4m3, e5m2"),
    ],
)
def test_bad_files_name_the_file_and_the_cause(text, words, tmp_path):
    with pytest.raises(InputError, match=f"mine.toml: .*{words}"):
        load(tmp_path, text)


@pytest.mark.parametrize(
    ("name", "dtype", "tflops"),
    [
        ("a100", "f16", 312),
        ("h100", "bf16", 989),
        ("h100", "tf32", 495),
        ("h200", "e4m3", 1979),
        ("h20", "bf16", 148),
        ("t4", "f16", 65),
        ("l4", "f16", 121),
        ("l40s", "e4m3", 733),
        ("rtx4090", "f32", 82.6),
        ("mi250x", "f16", 383 / 2),
        ("mi300x", "f16", 1307),
        ("mi355x", "mxfp4", 10000),
        ("rx7900xtx", "f16", 123),
        ("rx9070xt", "e4m3", 389),
    ],
)
def test_rates_multiply_out_to_the_published_peak(name, dtype, tflops):
    gpu = get_target(name)
    peak = 2 * gpu.rates.macs_per_sm_clock[dtype] * gpu.sm_count * gpu.rates.clock_mhz / 1e6
    assert peak == pytest.approx(tflops, rel=0.01)


def test_letter_case_of_a_files_names(tmp_path):
    text = 'extends = "L4"\nvendor = "NVIDIA"\narch = "SM_89"\ninstruction_sets = ["MMA"]\nfeatures = ["CP_ASYNC"]'
    mine = load(tmp_path, text)
    assert (mine.vendor, mine.arch, mine.instruction_sets, mine.features) == (
        "nvidia",
        "sm_89",
        ("mma",),
        ("cp_async",),
    )


def test_a_file_says_how_many_sms_its_clusters_fill(tmp_path):
    own = load(tmp_path, 'extends = "h100"\nsm_count = 64\n[limits]\ncluster_sms = [32, 30, 24]')
    assert filled_sms(own) == [64, 60, 48]
    pins = {"tile_m": 128, "tile_n": 256, "cluster_m": 2, "cluster_n": 2, "grid_order": "persistent"}
    assert plan(Matmul(m=8192, n=8192, k=512, dtype="bf16"), own, where=pins).resources.grid[0] == 48
    with pytest.raises(InputError, match="no later entry is larger"):
        load(tmp_path, 'extends = "h100"\n[limits]\ncluster_sms = [120, 132]')


def test_a_file_that_does_not_say_so_takes_its_architectures_figures(tmp_path):
    h100 = get_target("h100")
    older = load(tmp_path, "\n".join(x for x in to_toml(h100).splitlines() if "cluster_sms" not in x))
    assert older.limits.cluster_sms is None and filled_sms(older) == list(h100.limits.cluster_sms)
    assert filled_sms(get_target("a100")) == [108]
