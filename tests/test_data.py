import dataclasses
import itertools
import random
import re

import pytest

import zen_cot
from zen_cot import Chain, InputError, Problem
from zen_cot.data import datasets, generated, held_out, shuffle
from zen_cot.tasks.synthetic import generator, word_problems
from zen_cot.tasks.synthetic.task import SyntheticTask

CORPUS = generator.Corpus(**zen_cot.default_config().data.synthetic)


def generate_problems(corpus, split, count):
    return [generator.ProblemSplit(corpus, split)[index] for index in range(count)]


def solve_by_substitution(text):
    """A reference solver that shares no code with the generator or the verifier."""
    counts = {
        (person, item): int(n) for person, n, item in re.findall(r"(\w+) has (\d+) (\w+)\.", text)
    }
    relations = re.findall(r"(\w+) has (\d+) (more|fewer|times as many) (\w+) \w+ (\w+)\.", text)
    for person, n, relation, item, other in relations * len(relations):
        if (base := counts.get((other, item))) is not None:
            counts[person, item] = {"more": base + int(n), "fewer": base - int(n)}.get(
                relation, base * int(n)
            )
    item, person = re.search(r"How many (\w+) does (\w+)", text).groups()
    return str(counts[person, item])


def test_corpus_without_flaws_has_correct_answers_and_labels():
    problems = generate_problems(generator.Corpus(2, generator.MAX_STEPS, 0, 0, 0, 0), "train", 400)
    assert {len(problem.solution.steps) for problem in problems} == set(range(2, 18))
    for problem in problems:
        assert problem.answer == problem.solution.answer == solve_by_substitution(problem.text)
        assert set(SyntheticTask().verify_steps(problem, problem.solution).labels) == {1}
        assert problem.text.count(".") > len(problem.solution.steps) + 1  # A distractor.


@pytest.mark.parametrize(
    ("rate", "reason"),
    [("irrelevant_rate", "irrelevant"), ("repeat_rate", "repeats"),
     ("early_stop_rate", "no step reaches"), ("slip_rate", "wrong arithmetic")],
)  # fmt: skip
def test_flaw_frequency_matches_configured_rate(rate, reason):
    rates = dict.fromkeys(["irrelevant_rate", "repeat_rate", "early_stop_rate", "slip_rate"], 0.0)
    probability = getattr(CORPUS, rate)
    problems = generate_problems(
        generator.Corpus(2, 10, **rates | {rate: probability}), "train", 3000
    )
    verdicts = [SyntheticTask().verify_steps(problem, problem.solution) for problem in problems]
    step_count = sum(len(problem.solution.steps) for problem in problems)
    expected_count = probability * (step_count if rate == "slip_rate" else len(problems))
    assert str(verdicts).count(reason) == pytest.approx(expected_count, abs=4 * expected_count**0.5)


def test_synthetic_splits_are_disjoint_in_small_problem_space(monkeypatch):
    monkeypatch.setattr(generator, "GOODS", ["pens", "eggs"])
    monkeypatch.setattr(generator, "PEOPLE", generator.PEOPLE[:9])
    monkeypatch.setattr(generator, "OPERAND_RANGES", {"+": [2], "-": [2], "*": [2]})
    fact_sets = [
        {
            tuple(word_problems.parse_problem(p.text).find_needed_facts())
            for p in generate_problems(generator.Corpus(2, 2, 0, 0, 0, 0), split, 3000)
        }
        for split in generator.SPLIT_SIZES
    ]
    assert len(fact_sets[0]) < 3000  # Problems do recur here.
    assert len(set.union(*fact_sets)) == sum(map(len, fact_sets))


def test_each_epoch_contains_every_index_once():
    stream = [x for step in range(5) for x in shuffle.sample_indices(10, 4, 0, "any", step)]
    assert sorted(stream[:10]) == sorted(stream[10:]) == list(range(10))
    assert stream[:10] != stream[10:]


@pytest.mark.parametrize("size", [1, 2, 3, 17, 64, 1000])
def test_shuffle_is_permutation(size):
    assert sorted(shuffle.sample_indices(size, size, 3, "any", 2)) == list(range(size))


def test_shuffle_is_uniform_and_uses_constant_memory():
    first_indices = [shuffle.sample_indices(5, 1, seed, "any", 0)[0] for seed in range(2000)]
    assert all(abs(first_indices.count(index) - 400) < 70 for index in range(5))
    assert len(set(shuffle.sample_indices(10**15, 100, 0, "any", 10**9))) == 100


class Addition(zen_cot.Task):
    def __init__(self, max_operand=30, **overrides):
        self.max_operand, self.problem_overrides = max_operand, overrides

    def generate_problem(self, rng):
        a, b = rng.randint(1, self.max_operand), rng.randint(1, self.max_operand)
        solution = Chain((f"{a} + {b} = {a + b}",), str(a + b))
        problem = Problem(f"{a} + {b}?", a + b, solution, extra_columns={"operands": [a, b]})
        return dataclasses.replace(problem, **self.problem_overrides)


def load_generated(task):
    return datasets.load_dataset("generated", task=task)


def test_generated_splits_are_disjoint_and_evaluation_has_no_duplicates():
    dataset = load_generated(Addition())
    training = itertools.islice(dataset.get_training_problems("solution"), 3000)
    validation, test = map(dataset.get_evaluation_problems, ("validation", "test"))
    texts = [{problem.text for problem in split} for split in (training, validation, test)]
    assert len(set.union(*texts)) == sum(map(len, texts)) <= 30 * 30
    assert len(test) == len(texts[2]) > 50
    assert dataset.get_evaluation_keys() == {problem.key for problem in validation + test}


def test_generated_problem_depends_only_on_its_index():
    first, second = (generated.GeneratedSplit(Addition(), "train") for _ in range(2))
    assert [first[index] for index in (5, 0, -1)] == [second[5], second[0], second[len(second) - 1]]
    for problem in shuffle.sample_batch(first, 4, 0, "any", 7):
        assert str(sum(problem.extra_columns["operands"])) == problem.answer


def test_generated_digest_changes_only_with_problems():
    class GradedAddition(Addition):
        def grade_answer(self, problem, answer):
            return True

    digest = load_generated(Addition()).digest
    assert load_generated(GradedAddition()).digest == digest
    assert load_generated(Addition(31)).digest != digest
    assert load_generated(Addition(extra_columns={})).digest != digest


def test_generated_is_accepted_as_evaluation_source():
    expected = load_generated(Addition()).get_evaluation_problems("test")
    assert zen_cot.load_problems("generated", 3, "test", task=Addition) == expected[:3]
    assert zen_cot.load_problems("generated", 0, task=Addition) == []
    training_keys = [expected[0].key]
    selected = held_out.select_problems("generated", "test", 2, training_keys, task=Addition())
    assert selected == (expected[1:3], "test")
    with pytest.raises(InputError, match="split='dev' must be one of"):
        zen_cot.load_problems("generated", 1, "dev", task=Addition)


@pytest.mark.parametrize(
    ("task", "required_field", "message"),
    [
        (None, "answer", "defines generate_problem"),
        (Addition(answer=""), "answer", "requires_gold_answer = False"),
        (Addition(solution=Chain((), None)), "solution", "scratchpad.steps=0"),
        (Addition(solution=Chain((), None)), "steps", "prm.corpus_problems=0"),
        (Addition(solution=Chain(("a",), None)), "solution", "solution has no answer"),
        (Addition(0), "answer", "ValueError"),
    ],
)
def test_unusable_generated_problems_raise_input_error(task, required_field, message):
    with pytest.raises(InputError, match=message):
        load_generated(task).get_training_problems(required_field)


def test_invalid_generators_raise_input_error():
    class Unseeded(Addition):
        def generate_problem(self, rng):
            return super().generate_problem(random.Random())

    with pytest.raises(InputError, match="from its rng argument"):
        _ = load_generated(Unseeded()).digest
    with pytest.raises(InputError, match=r"extra_columns .* set is not JSON serializable"):
        _ = load_generated(Addition(extra_columns={"operands": {1}})).digest
    with pytest.raises(InputError, match="many different texts"):
        load_generated(Addition(1)).get_evaluation_keys()
