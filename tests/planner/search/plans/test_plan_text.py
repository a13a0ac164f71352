"""A printed plan leads with a few fields, and still shows every other one."""

import re

import tileproof as tp


def printed_fields(plan):
    """Those of the first row, and those under "details"."""
    first, _, rest = str(plan).partition("\n  predicted")
    return [dict(re.findall(r"([\w.]+)=(\S+)", text)) for text in (first, rest.partition("\n  details")[2])]


def test_tiles_come_first_and_a_split_only_where_it_is_used():
    op = tp.Matmul(m=256, n=256, k=1024, dtype="f16")
    usual = ["tile_m", "tile_n", "tile_k", "stages", "warps", "instruction"]
    for split_k, leading in ((1, usual), (2, [*usual, "split_k"])):
        plan = tp.plan(op, "a100", where={"tile_m": 64, "tile_n": 64, "split_k": split_k})
        main, details = printed_fields(plan)
        assert list(main) == leading and main.keys().isdisjoint(details)
        assert main | details == {
            name: str(value) for name, value in plan.schedule.items() if value != "auto"
        }


def test_the_fields_that_a_user_declared_come_first():
    model = tp.Model(fields={"rows": [2], "unroll": [1]})
    assert printed_fields(tp.plan(model, "a100")) == [{"rows": "2", "unroll": "1"}, {}]
