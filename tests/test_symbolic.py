import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
import sympy

from zen_cot.tasks.math.symbolic.labels import verify_chain
from zen_cot.text.chains import Chain

SHOP_PROBLEM = "Mia buys 6 pens at $3 each and 5 pads at $8 each. She is 13. How much does she pay?"
PENS, PADS, TOTAL = "Pens cost 6 * 3 = $18.", "Pads cost 5 * 8 = $40.", "She pays 18 + 40 = $58."


def verify_steps(*texts, problem="Work it out.", answer=None):
    return verify_chain(problem, Chain(texts, answer))


def get_labels(*texts, **options):
    return verify_steps(*texts, **options).labels[:-1]


@pytest.mark.parametrize(
    ("template", "correct", "incorrect"),
    [
        ("She pays $4 x 6 = $@ in all.", "24", "25"),
        ("(1,000 + 200) / 50 = @", "24", "26"),
        ("3 boxes * 4 pens per box + 12 pens = @ pens", "24", "22"),
        ("If he has 3 bags, he has a total of 3 * 7 = @.", "21", "28"),
        ("It costs 5 (the fare) + 2 (the tip) = @.", "7", "8"),
        ("That makes <<6*4=@>>@ eggs.", "24", "20"),
        ("That makes 6*4 = <<6*4=24>>@ eggs.", "24", "42"),
        ("2 * (3 + 4) = 2 * @ = 14", "7", "8"),
        ("2 + 3 = 5 * 4 = @", "20", "21"),
        ("Total = 12 + 30. Total = @.", "42", "44"),
        ("We need 6 * 7, which is @.", "42", "48"),
        ("9 times 4 minus 6 equals @.", "30", "32"),
        ("20% of 150 is @.", "30", "35"),
        ("6 / 25 = @%", "24", "26"),
        ("12 / 1/2 = @", "24", "20"),
        ("2 1/2 * 4 = @", "10", "4"),
        (r"$2\frac{1}{2} + \dfrac34 = \frac{@}{4}$", "13", "7"),
        ("10 / 3 = @", "3.33", "3.35"),
        ("73 / 3 = @ boxes", "25", "26"),
        ("0.33 * 90 = @", "30", "33"),
        ("11/18*162 = @", "99.00000000000001", "99.1"),
        (r"\(\sqrt{50} \approx @\)", "7.07", "7.7"),
        ("47 ÷ 5 = 9 with a remainder of @.", "2", "3"),
        ("2 hours = @ minutes", "120", "100"),
        ("3 feet + 6 inches = @ inches", "42", "9"),
        ("1 hour and 20 minutes + 10 minutes = @ minutes", "90", "30"),
        ("50 km/hour * 2 days = @ km", "2400", "100"),
        ("25 cents * 8 = $@", "2", "3"),
        (r"\[ 4 \text{ kg} \times \$2.50/\text{kg} = \$@ \]", "10", "12"),
        (r"$\binom{6}{2} \cdot 3! = \boxed{@}$", "90", "45"),
        (r"$\lceil -2.5 \rceil + |{-3}| + \gcd(12, 18) = @$", "7", "6"),
        (r"$\log_2 8 + \sqrt[3]{-8} + \sin 30^\circ = @$", "1.5", "2.5"),
        ("$2^{70} + 1 = @$", str(2**70 + 1), str(2**70)),
        (r"\begin{align*} 3 \cdot 5 + 1 &= 15 + 1 \\ &= @ \end{align*}", "16", "17"),
        (r"$\frac{2}{3} < \frac{@}{5}$", "4", "3"),
        ("$p = (x + 3)^2 = x^2 + @x + 9$", "6", "3"),
        ("$2(a + 4) - 1 = 2a + @$", "7", "3"),
        ("3x + 5 = 20. Subtract 5: 3x = @.", "15", "25"),
        (r"\[ x^2 - 5x + 6 = 0 \] \[ (x - 2)(x - @) = 0 \]", "3", "3)(x - 2) + 1 + (0"),
        ("7x = 10, so x = @.", "1.43", "1.6"),
        ("$2(x + y) + x = 9$, which simplifies to $3x + @y = 9$.", "2", "4"),
    ],
)
def test_verify_chain_accepts_true_and_rejects_false_relation(template, correct, incorrect):
    assert get_labels(template.replace("@", correct)) == [1]
    assert verify_steps(template.replace("@", incorrect)).first_error == 0


@pytest.mark.parametrize(
    "step",
    [
        "First we read the question.",
        "x + 2 * 3 = 24",
        "Twice 3 + 4 = 10",
        "The cost - 3 + 4 = 20",
        "The pay for 8 hours = 96 - 6",
        "50 + 10% = 55",
        "2 pens + 1 pad = $7",
        "2/3 is equal to $20",
        "30 * 4 = 2 hours",
        "3:30 + 45 = 4:15",
        "1/0 = 24",
        "Then 2 + 2 = 5, which is impossible.",
        "$101_2 + 1 = 110_2$",
        r"$1 + 2 + \dots + 10 = 55$",
        r"$3 \cdot 5 \equiv 1 \pmod 7$",
        r"$\sin 30 = 0.5$",
        "$x + y = 5$ and $x - y = 1$",
        "If $2x = 4$, we are done. If $2x = 6$, we are not.",
    ],
)
def test_verify_chain_abstains_on_undecidable_step(step):
    assert get_labels(step) == [None]


def test_verify_chain_skips_non_decimal_arithmetic():
    assert get_labels("5 + 3 = 10", problem="Add 5 and 3 in base 8.") == [None]


def test_verify_chain_accepts_equations_implied_by_premises():
    problem = "Solve $x + y = 5$ and $x - y = 1$."
    assert get_labels("Adding, $2x = 6$.", "$x = 3$", "Then $y = 2$.", problem=problem) == [1, 1, 1]


def test_propagated_error_is_labelled_only_at_its_source():
    assert get_labels("2x + 1 = 9", "2x = 10", "x = 5") == [None, -1, 1]
    verdict = verify_steps(
        "Pens cost 6 * 3 = $19.", PADS, "She pays 19 + 40 = $59.", problem=SHOP_PROBLEM
    )
    assert verdict.labels[:-1] == [-1, 1, 1]
    assert verdict.steps[0].reason == "wrong arithmetic: 6*3 = 19"


@pytest.mark.parametrize(
    ("texts", "expected", "first_error"),
    [
        ([PENS, PADS, TOTAL], [1, 1, 1], -1),
        ([PENS, PADS, TOTAL, "The answer is 58."], [1, 1, 1, 1], -1),
        ([PENS, PENS, PADS, TOTAL], [1, 0, 1, 1], -1),
        ([PENS, "All the pens come to 3 x 6 = 18 dollars.", PADS, TOTAL], [1, 0, 1, 1], -1),
        (["She buys pens.", "So again, she buys pens", PENS, PADS, TOTAL], [None, 0, 1, 1, 1], -1),
        ([PENS, "In 6 years she is 13 + 6 = 19.", PADS, TOTAL], [1, -1, 1, 1], -1),
        ([PENS, PADS, TOTAL, "To check: 58 / 2 = 29."], [1, 1, 1, 0], -1),
        ([PENS, "Pads cost 5 * 83 = $415.", "She pays 415 - 357 = $58."], [None, -1, -1], 1),
        ([PENS, "5 - 8 = -3 pads", PADS, TOTAL], [1, -1, 1, 1], 1),
        (["6 pens / 3 dollars per pen = 2", PENS, PADS, TOTAL], [-1, 1, 1, 1], 0),
    ],
)
def test_labels_reflect_dependence_of_answer_on_steps(texts, expected, first_error):
    verdict = verify_steps(*texts, problem=SHOP_PROBLEM, answer="58")
    assert (verdict.labels[:-1], verdict.first_error) == (expected, first_error)


@pytest.mark.parametrize("ending", [[], ["#### 58"], [r"So $\boxed{58}$."], ["The answer is $58."]])
def test_missing_answer_is_inferred_from_last_steps(ending):
    verdict = verify_steps(
        "She is 13 + 6 = 19 later.", PENS, PADS, TOTAL, *ending, problem=SHOP_PROBLEM
    )
    assert verdict.labels[:4] == [-1, 1, 1, 1]
    assert verdict.answer.label == -1


def test_equal_calculation_for_another_subject_is_not_a_repeat():
    texts = "Al has 2 * 6 = 12.", "Bo has 2 * 6 = 12.", "12 + 12 = 24"
    assert get_labels(*texts, problem="Al and Bo each have 2 bags of 6. How many in all?") == [
        1,
        1,
        1,
    ]
    texts = "Al has 2 * 6 = 12.", "Bo has 2 * 6 = 12.", "Al: 12 + 1 = 13. Bo: 12 - 1 = 11."
    assert get_labels(*texts, problem="Al and Bo each have 2 bags of 6. Bo gives Al one.") == [
        1,
        1,
        1,
    ]


def test_rejected_option_is_not_labelled_irrelevant():
    problem = "Which costs more, 6 pens at $3 or 5 pads at $8? Give that cost."
    assert get_labels(PENS, PADS, problem=problem, answer="40") == [None, 1]


def test_answer_label_requires_answer_in_last_step():
    verdicts = [
        verify_steps(PENS, PADS, problem=SHOP_PROBLEM, answer=answer)
        for answer in ("40", "58", "997")
    ]
    assert [verdict.answer.label for verdict in verdicts] == [1, None, -1]
    assert (
        verify_steps(PENS, PADS, TOTAL, "The answer is 997.", problem=SHOP_PROBLEM).first_error == 3
    )


def generate_expression(rng, depth):
    """Returns the LaTeX text and the exact value of a random expression."""
    if depth == 0:
        return str(number := rng.randint(1, 30)), Fraction(number)
    (left, a), (right, b) = (generate_expression(rng, rng.randrange(depth)) for _ in range(2))
    choices = [(f"({left} + {right})", a + b), (f"({left} - {right})", a - b)]
    choices += [(rf"({left} \times {right})", a * b)]
    return rng.choice(choices + ([(rf"\frac{{{left}}}{{{right}}}", a / b)] if b else []))


def test_labels_match_exact_arithmetic_on_random_expressions():
    rng = random.Random(0)
    for _ in range(200):
        text, value = generate_expression(rng, 4)
        assert get_labels(f"${text} = {value}$") == [1], text
        assert get_labels(f"${text} = {value + rng.choice([-3, 2])}$") == [-1], text


def test_labels_match_sympy_on_random_expansions():
    rng = random.Random(0)
    x, y = sympy.symbols("x y")
    for _ in range(30):
        product = sympy.prod(rng.randint(1, 5) * x + rng.randint(1, 5) * v for v in (y, -1, y**2))
        for error_term, label in ((0, 1), (x * y, -1)):
            text = (
                f"$s = {sympy.latex(product)} = {sympy.latex(sympy.expand(product + error_term))}$"
            )
            assert get_labels(text) == [label], text


@pytest.mark.parametrize(
    "step",
    [
        "$5^{5^{5^{5^5}}} = 1$",
        "$10^{10^{10}}! = 1$",
        "9**9**9**9 = 24",
        r"$\binom{999999999}{99999999} = 1$",
        "$2^{2000} = 1.5$",
        pytest.param("(" * 10_000 + "1" + ")" * 10_000 + " = 24", id="too long"),
        pytest.param("(" * 150 + "1" + ")" * 150 + " = 24", id="brackets"),
        pytest.param("-" * 390 + "1 + 1 = 24", id="signs"),
        pytest.param("9" * 5000 + " + 1 = 24", id="digits"),
        pytest.param("1 + 1 = 3. " * 100_000, id="megabyte"),
    ],
)
def test_verify_chain_abstains_above_size_limits(step):
    assert get_labels(step) == [None]


def test_chain_above_step_limit_has_one_label_per_step():
    labels = get_labels(*["2 + 2 = 4"] * 2000)
    assert (len(labels), labels[:2], labels[-1]) == (2000, [1, 0], None)


def test_text_is_never_executed(tmp_path):
    code = f"__import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch()"
    verify_steps(f"{code} + 1 = 2", f"${code} = 2$", f"<<{code}=2>>", problem=code, answer=code)
    assert not (tmp_path / "ran").exists()


def test_task_registry_does_not_import_jax():
    code = "import sys, zen_cot.tasks.registry; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.filterwarnings("error")
def test_verdict_for_random_text_is_equal_across_threads():
    rng = random.Random(0)
    fragments = [
        *"0123456789()[]{}+-*/=.,^!|_ xyi$%°<≈\n٣²",
        " = ",
        " = ",
        "...",
        ",000",
        "<<",
        ">>",
    ]
    fragments += [r"\frac", r"\sqrt", r"\sin", r"\log", r"\gcd", r"\(", r"\)", r"\text{", "^{999}"]
    fragments += [" hours ", " minutes", " per ", " is ", " of ", " so ", r"\boxed", " 1/2"]
    random_texts = ["".join(rng.choices(fragments, k=rng.randint(0, 14))) for _ in range(3000)]

    def verify_sample(index):
        return verify_steps(
            *random_texts[index : index + 2], problem=SHOP_PROBLEM, answer=random_texts[index + 2]
        )

    indices = range(0, len(random_texts), 3)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(verify_sample, indices)) == [verify_sample(index) for index in indices]


@pytest.mark.parametrize(
    "step",
    [
        "Six cost 6 * 0.30 = $1.80 or 180 cents.",
        "Six cost 6 * 0.30 = $1.80, or 180 cents.",
        "Six cost 6 * 0.30 = $1.80 meaning 180 cents.",
        "Six cost 6 * 0.30 = $1.80 (180 cents).",
        "Six cost 6 * 0.30 = $1.80 which is 180 cents.",
        "Six cost 6 * 0.30 = 1.80 dollars or 180 cents.",
        "Six cost 6 * 0.50 = $3 or 12 quarters.",
        "Six cost 6 * 30 = 180 cents or $1.80.",
        "It takes 3 * 0.5 = 1.5 hours or 90 minutes.",
        "It rises 3 * 5% = 15% or 0.15.",
        "Each has 6 * 8 = 48 divided by 3 is 48/3 = 16.",
        "That is 6 + 8 = 14 times 2 gives 28.",
        "That is 6 * 8 = 48 minus 3 leaves 45.",
        "That is 6 * 8 = 48 plus 2 more is 50.",
        "That is 6 * 8 = 48 split among 4 is 48 / 4 = 12.",
        "Add 2 + 5 cups to the 6 + 9 cups on the shelf = 22 cups.",
        "Take 4 cups away from her 6 + 9 cups = 11 cups.",
        "Combine 3 cups with the other 6 + 9 cups = 18 cups.",
        "There are 2 + 5 cups and 6 + 9 mugs = 22 items.",
        "Share 30 cups among the 2 + 4 guests = 5 each.",
        "Adding 2 + 5 cups to 6 + 9 cups gives 22 cups.",
        "Subtract 2 + 5 from 6 + 9 = 8.",
    ],
)
def test_restated_amount_or_calculation_split_by_words_is_not_an_error(step):
    assert get_labels(step) != [-1]


@pytest.mark.parametrize(
    "step",
    [
        "Six cost 6 * 0.30 = $1.90 or 190 cents.",
        "Each has 6 * 8 = 48 divided by 3 is 48/3 = 19.",
        "He has 2 + 5 = 7 cups and 6 + 9 = 16 mugs.",
        "He has 3 bags for a total of 3 * 9 = 28 cups.",
    ],
)
def test_incorrect_arithmetic_next_to_operator_words_is_an_error(step):
    assert get_labels(step) == [-1]


@pytest.mark.parametrize(
    "last_step",
    [
        "So 72 * 5/6 = 60 are sold.",
        "So 5/6 of 72 is 60.",
        "So 72 / 6 * 5 = 60 are sold.",
        r"So $72 \times \frac{5}{6} = 60$ are sold.",
    ],
)
def test_fraction_used_in_a_later_product_is_needed(last_step):
    problem = (
        "A stall has 72 pies on 6 trays for 5 days. It sells 1/2, then 1/3. How many are sold?"
    )
    texts = "The share is 1/2 + 1/3 = 5/6.", last_step
    assert get_labels(*texts, problem=problem, answer="60") == [1, 1]
