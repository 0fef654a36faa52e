import pytest

from asrkit.core.machine import faster_in_bfloat16


@pytest.mark.parametrize(
    ("vendor", "flags", "faster"),
    [
        ("AuthenticAMD", "avx2", False),
        ("AuthenticAMD", "avx2 avx512f avx512_bf16", True),
        ("GenuineIntel", "avx2 avx512f avx512_bf16", False),
        ("GenuineIntel", "avx2 avx512f avx512_bf16 amx_bf16 amx_tile", True),
    ],
)
def test_bfloat16_is_chosen_only_where_it_is_faster(tmp_path, vendor, flags, faster):
    (tmp_path / "cpuinfo").write_text(f"vendor_id\t: {vendor}\nflags\t\t: fpu {flags}\n")
    assert faster_in_bfloat16(tmp_path / "cpuinfo") == faster


def test_an_unknown_cpu_stays_in_float32(tmp_path):
    assert not faster_in_bfloat16(tmp_path / "absent")
