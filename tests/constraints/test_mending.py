import random

from random_problems import RandomProblem

from tileproof.constraints.evaluate import Evaluator
from tileproof.constraints.expr import implies, integer
from tileproof.constraints.mending import mend

X, Y, Z = (integer(name, 1, 64) for name in "xyz")
OPTIONS = dict.fromkeys("yz", (1, 2, 4, 8, 16, 32, 64))


def test_it_names_no_condition_exactly_when_it_ends_at_a_solution():
    mended = 0
    for seed in range(200):
        problem = RandomProblem(random.Random(seed), scale=2**70 if seed % 4 == 0 else 1)
        options = {var.name: var.domain for var in problem.numbers + problem.names}
        start = {name: values[0] for name, values in options.items()}
        values, stubborn = mend(start, problem.conditions, options)
        assert all(map(Evaluator(values), problem.conditions)) == (not stubborn), seed
        assert all(values[name] in options[name] for name in options)
        mended += not stubborn and values != start
    assert mended > 30


def test_one_change_leads_to_the_next():
    conditions = [Y % X == 0, Z % Y == 0, implies(X > 4, (Y > 8) & (Z > 16))]
    assert mend({"x": 8, "y": 1, "z": 1}, conditions, OPTIONS) == ({"x": 8, "y": 16, "z": 32}, [])


def test_bystanders_are_not_among_the_conditions_that_resist():
    conflict = [Y % X == 0, Y < 8]
    assert set(mend({"x": 8, "y": 1, "z": 1}, [Z < 9, *conflict], OPTIONS)[1]) == set(conflict)
