"""The verb `score`."""

from collections.abc import Iterable, Mapping
from typing import Any

from zen_cot import losses
from zen_cot.data.chain_rows import Record, add_step_fields, read_chain
from zen_cot.data.rows import to_input_records
from zen_cot.evaluation import prm_quality
from zen_cot.inference import lengths
from zen_cot.models import pretrained
from zen_cot.models.networks import Model
from zen_cot.runtime.storage import Source


def score(rows: Iterable[Mapping[str, Any]], prm: Source | Model) -> list[Record]:
    """Rows {problem, steps} gain `scores`: the PRM score q in [-1, 1] for each step."""
    input_rows = to_input_records(rows)
    problems = [read_chain(row) for row in input_rows]
    model = pretrained.load_prm(prm)
    locations = (row.location for row in input_rows)
    lengths.check_lengths([model], zip(locations, problems, strict=True))
    results = [
        {"scores": losses.step_quality(probabilities[:-1]).tolist()}
        for (probabilities,) in prm_quality.compute_probabilities(model, problems)
    ]
    return list(map(add_step_fields, input_rows, problems, results))
