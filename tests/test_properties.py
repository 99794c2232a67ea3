import random

import pytest
from properties import FRAGMENTS, PROPERTIES


@pytest.mark.parametrize("name", PROPERTIES)
def test_property_holds_for_random_text(name):
    rng = random.Random(0)
    for _ in range(500):
        fragments = rng.sample(FRAGMENTS, rng.randint(1, 25))
        PROPERTIES[name]("".join(rng.choices(fragments, k=rng.randint(0, 40))))
