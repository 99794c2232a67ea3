"""For each type of gold answer: spellings that equal it, and near misses that do not."""

# ruff: noqa: E501, RUF001

import pytest

import zen_cot
from zen_cot.tasks.math import grader

# Each case is (gold, equal answers, different answers). Answers are separated by " ¦ ".
NUMBERS = [
    ("3e-4", r"0.0003 ¦ 3 \times 10^{-4} ¦ 3E-04 ¦ 3*10^-4 ¦ 3×10⁻⁴ ¦ \frac{3}{10000}", "3e4 ¦ 3e-5 ¦ 0"),
    ("58,000", r"5.8 \cdot 10^4 ¦ 5.8e4 ¦ 58 thousand ¦ 58\,000 ¦ 58 000 ¦ 58{,}000 ¦ 2 \cdot 29000", "58 ¦ 5.8 ¦ 58,001"),
    ("2.5 million", "2,500,000 ¦ 2.5e6", "2.5 ¦ 2.5 billion"),
    ("3.75", r"3 3/4 ¦ 3\frac{3}{4} ¦ 3¾ ¦ 15/4 ¦ 3 and 3/4 ¦ \tfrac{15}4 ¦ x = 3\frac34", r"3 ¦ 33/4 ¦ 3 \cdot \frac34"),
    ("-3.75", r"-3 3/4 ¦ −3.75 ¦ –3.75 ¦ \frac{-15}{4} ¦ -\$3.75", "3.75 ¦ -2.25"),
    ("21/2", "10.5", "2 1/2"),
    ("1/3", r"0.333333 ¦ 0.\overline{3} ¦ 2/6 ¦ 3^{-1} ¦ 1:3 ¦ \frac13 \approx 0.333", "0.33 ¦ 333333/1000000"),
    ("7", r"seven ¦ 007 ¦ 7th ¦ 7^{\text{th}} ¦ **7** ¦ \mathbf{7} ¦ \text{7} ¦ n = 7 ¦ a + b = 7 ¦ 3 + 4 = 7 ¦ (C) 7 ¦ x \approx 7 ¦ \lfloor 7.5 \rfloor ¦ \log_2(128) ¦ 7 \text{ or } 7.0",
     r"3(4) ¦ 3 4 ¦ (3)(4) ¦ 7x ¦ 7 x ¦ 7m ¦ 7h ¦ 7ab ¦ 7 ab ¦ 7 xyz ¦ 7\pi ¦ 7! ¦ 7\mathrm{i} ¦ 7\text{e} ¦ 7\mathbf{v} ¦ 4+3s ¦ 4 + 3 m ¦ 7 \text{ or } 8 ¦ \pm 7 ¦ 6 = 7 ¦ x > 7 ¦ x \ne 7 ¦ x^2 - 2 = 7 ¦ 7, 8 ¦ (7, 7) ¦ 7 \text{ at least} ¦ 7 squared ¦ 7 \sin x ¦ x = 6, x = 7 ¦ x = 6 \text{ or } x = 7 ¦ 5 \approx 7 ¦ \text{not } 7 ¦ 7 hours 5 minutes ¦ May 7"),
    ("2018", "2,018", "2024-01-05"),
    (r"\frac{1}{25!}", r"\frac{26}{26!}", r"\frac{1}{26!} ¦ 0 ¦ 0.0"),
    ("2^{-80}", "4^{-40}", r"2^{-81} ¦ 0 ¦ 10^{-30}"),
    ("6.6e-34", r"66 \times 10^{-35} ¦ \frac{13.2}{2} \times 10^{-34}", r"6.7e-34 ¦ 6.6e-35 ¦ 0 ¦ \frac{6.6}{10^{35}}"),
    (r"\sqrt{2} \cdot 10^{-40}", r"\frac{2}{\sqrt2 \cdot 10^{40}}", r"\sqrt{3} \cdot 10^{-40}"),
    ("10^{30}", "1e30", r"10^{30} + 1 ¦ \sqrt{10^{60} + 1}"),
    (r"35\%", r"35 ¦ 0.35 ¦ 35 percent ¦ \frac{7}{20} ¦ (30 + 5)\%", r"0.35\% ¦ \$35 ¦ 3500"),
    ("132_5", "132_{5} ¦ 132 ¦ 132₅", "132_7 ¦ 42_5 ¦ 130_7 + 2"),
]  # fmt: skip
UNITS = [
    ("$8", r"8 ¦ 8 dollars ¦ \$8.00 ¦ 8 USD ¦ US$8 ¦ $8 per hour ¦ 8$ ¦ $8 each", "8 cents ¦ 8¢ ¦ €8 ¦ 8 kg ¦ 800 cents"),
    ("640", "₹640 ¦ ¥640 ¦ Rs. 640 ¦ 640 m ¦ 640kg ¦ 640 km/h ¦ 640 cm² ¦ 640°F ¦ 640 red marbles", "640k"),
    ("9 (crayons)", "9 ¦ 9 crayons ¦ 9 new crayons ¦ x = 9", "9 erasers ¦ 9 kg ¦ 8 crayons"),
    ("4.5 (litres)", r"4.5 ¦ 4.5 L ¦ \frac92 \text{ liters}", "4.5 ml"),
    ("18°C", r"18 ¦ 18^\circ ¦ 18 degrees Celsius ¦ 18^{\circ}\mathrm{C} ¦ 18℃", "18°F ¦ -18°C ¦ 18 K"),
    ("20 cm^2", r"20 ¦ 20 \text{ cm}^2 ¦ 20 square centimeters ¦ 20 sq. cm ¦ 20 cm2 ¦ 20 square units", r"20 cm ¦ 20 cm^3 ¦ 20 \text{ m}^2"),
    ("60 mph", "60 miles per hour ¦ 60 mi/h ¦ 60 miles an hour", "60 km/h ¦ 60 miles"),
    (r"9.8 \, \mathrm{m/s^2}", r"9.8 ¦ 9.8 m/s² ¦ 9.8 \text{ m}/\text{s}^2", "9.8 m/s"),
    ("6 km north", "6 km", "6 km south"),
    ("2 hours 10 minutes", r"2 h 10 min ¦ 2 \text{ hours and } 10 \text{ minutes}", "2 ¦ 2 hours ¦ 2 hours 15 minutes ¦ 10 hours 2 minutes"),
    (r"5\sqrt{3} \text{ feet}", r"\sqrt{75} ¦ 5√3 ft ¦ h = 5\sqrt3 \text{ ft}", r"5\sqrt{3} \text{ inches} ¦ 5"),
    ("3 h", "3 ¦ 3 hours", "3 minutes"),
    ("6 (third graders)", "6", "6 teachers"),
    ("2", "2nd ¦ 2 mg ¦ 2kg", r"2mg ¦ 2 bc ¦ 2st ¦ 2 h ¦ 1 + 1 mg ¦ $2M ¦ 2 and a half"),
    (r"5 \text{ MW}", "5", r"5 \text{ mW}"),
    ("4m", "4 m ¦ m + 3m ¦ 4 meters", "4 ¦ 4M ¦ 4s"),
    (r"\frac{2}{7} s", r"\frac{2s}{7}", r"\frac{2}{7}"),
]  # fmt: skip
OPTIONS_AND_TEXT = [
    ("D", r"(D) ¦ d ¦ \text{(D)} ¦ \textbf{(D)}\ 12 ¦ D) 12 ¦ D. a prime ¦ D: it halves ¦ Option D ¦ D (12) ¦ (D) -4 ¦ [D] ¦ D - twelve ¦ (D) 25°C",
     r"C ¦ (C) 12 ¦ D or C ¦ (D) or (C) ¦ D, C ¦ (D) 12 or (A) 9 ¦ (D) 12 (A) 9 ¦ DC ¦ Dog ¦ D + 1 ¦ not D ¦ (D) is wrong ¦ D/C ¦ 12 ¦ D - C"),
    ("(B) 5/6", r"B ¦ 5/6 ¦ (B) \frac{5}{6}", "A ¦ (A) 5/6 ¦ 5"),
    ("A. Turing", "A. Turing", "A. Church"),
    ("A, C", r"C, A ¦ \text{A and C}", "A ¦ A, B ¦ A, B, C"),
    ("C, A, B", r"\text{C,A,B}", "A, B, C"),
    ("Yes", r"yes ¦ \text{Yes} ¦ True ¦ Yes, it does", "No ¦ yes or no ¦ Yes, or no ¦ Yesterday ¦ sey"),
    ("false", "False ¦ No", "true ¦ No solution ¦ 0"),
    ("listen", r'Listen ¦ \text{listen} ¦ "listen"', r"silent ¦ \text{silent} ¦ listen or silent"),
    (r"\text{Noel}", "Noel ¦ NOEL", "Leon"),
    ("on", "On", "no"),
    ("PQRS", r"\text{PQRS}", "QPSR"),
    ("oak elm ash", "oak, elm, ash", "ash elm oak ¦ oak elm"),
    ("red, green, and blue", "red, green, blue", "blue, green, red"),
    ("Tom and Sue", "Sue and Tom", "Tom ¦ Tom or Sue"),
    ("the north pole", "North Pole", "south pole"),
    ("Gate 12", "gate 12", "Gate 21 ¦ 12"),
    ("B A C", "B, A, C", "A B C"),
    ("CO2", "CO2", "OC2 ¦ 2CO"),
    ("3-1", "3 - 1 ¦ 3–1", "4-2 ¦ 2"),
    ("北京", r"\text{北京}", "京北"),
]  # fmt: skip
TIMES_AND_DATES = [
    ("6:45 pm", r"6:45 PM ¦ 6:45\text{ p.m.} ¦ 18:45 ¦ 06:45pm ¦ 6\!:\!45 \text{ pm}", "6:45 am ¦ 2:15 pm ¦ 6:45 ¦ 6"),
    (r"8 \text{ a.m.}", "8 am ¦ 8:00 AM ¦ 08:00", r"8 pm ¦ 8\text{ p.m.} ¦ 20:00"),
    ("12 pm", "noon ¦ 12:00", "12 am ¦ midnight"),
    ("3:20", "3:20 pm ¦ 03:20 ¦ 3/20", "6:40 ¦ 15:20"),
    ("2021-03-09", "March 9, 2021 ¦ 9 Mar 2021 ¦ 03/09/2021 ¦ 2021/3/9 ¦ 9th of March, 2021", "2021-09-03 ¦ 09/03/2021 ¦ 2009 ¦ March 9 ¦ 2020-03-08"),
    ("06/12/1998", "June 12, 1998", "12/06/1998 ¦ 03/06/1998"),
    (r"\text{April 3}", r"Apr. 3rd ¦ 3 April ¦ \text{April } 3^{\text{rd}}", "April 4 ¦ 3 ¦ April 3 or 4"),
]  # fmt: skip
ALGEBRA = [
    ("(y-4)^2", r"y^2 - 8y + 16 ¦ (4-y)**2 ¦ y²−8y+16 ¦ f(y) = (y-4)(y-4)", "y^2 - 16 ¦ (x-4)^2 ¦ (Y-4)^2"),
    (r"\frac{1}{n} - \frac{1}{n+2}", r"\frac{2}{n(n+2)} ¦ 2/(n^2+2n)", r"\frac{1}{n(n+2)}"),
    ("k(k+1)^2", "k^3 + 2k^2 + k", "k^2(k+1)^2"),
    (r"\sin 2\theta", r"2\sin\theta\cos\theta ¦ 2 sin(θ) cos(θ)", r"2\sin\theta"),
    (r"\sec^2 t", r"1 + \tan^2 t", r"\tan^2 t"),
    ("|x|", r"\sqrt{x^2} ¦ abs(x)", "x"),
    (r"2\sqrt{5}", "2√5 ¦ √20 ¦ √(20) ¦ sqrt(4*(2+3)) ¦ 4.472136", r"√10 ¦ 4.47 ¦ 2\sqrt[3]{5}"),
    (r"\sqrt{3 + 2\sqrt2}", "1 + √2", "1 + √3"),
    (r"\frac{1}{2}", r"\sin 30^\circ ¦ \cos\frac{\pi}{3} ¦ .5", r"\sin 30"),
    (r"\frac{\pi}{4}", r"π/4 ¦ pi/4 ¦ \frac\pi4 ¦ 0.25\pi ¦ \arctan 1", r"\frac14"),
    ("3 + 8d", "8d + 3", "11 ¦ 8D + 3"),
    ("ad + bc", "bc + da ¦ cb + ad", "ab + cd"),
    ("2h + 1", "1 + 2h", "3 ¦ 1 + 2"),
    ("xy", r"yx ¦ x \cdot y", "x"),
    ("mgh", r"m \cdot g \cdot h", "mg"),
    ("R", "2R - R", "r"),
    (r"\frac{T}{t}", "T/t", r"1 ¦ \frac{t}{T}"),
    ("2 - 5i", r"2 - 5\mathrm{i} ¦ -5i + 2 ¦ \frac{5 + 2i}{i}", "-3 ¦ 2 + 5i ¦ 2 - 5I"),
    ("3e^2", r"3\mathrm{e}^{2} ¦ 3\exp(2)", "9 ¦ 3"),
    ("-3", r"\sqrt[3]{-27} ¦ negative 3 ¦ \int_0^3 -1 dx", "3"),
    (r"\infty", r"+\infty ¦ ∞ ¦ infinity", r"-\infty ¦ \frac{1}{0}"),
    (r"\binom{n}{2}", r"\frac{n(n-1)}{2}", r"\frac{n(n+1)}{2}"),
    ("2:3:5", "2 : 3 : 5", "2:5:3 ¦ 2/15"),
    ("I = 4", "4 ¦ I = 2^2", "I = 5 ¦ J = 4"),
    ("E = 4", "4", "E = 5"),
    ("y = 2x + 1", r"2x + 1 ¦ 4x - 2y + 2 = 0 ¦ x = \frac{y-1}{2} ¦ 1 + 2x = y", "y = 2x - 1 ¦ 0 = 0 ¦ y^2 = (2x+1)^2 ¦ y > 2x + 1 ¦ z = 2x + 1"),
    ("3x + 4y = 12", r"\frac{x}{4} + \frac{y}{3} = 1 ¦ y = -0.75x + 3", "12 ¦ 4x + 3y = 12 ¦ x = 12"),
    ("x = 2", "x = 1 + 1 = 2", "x^2 = 4 ¦ x = 2, 3"),
    (r"w = t\begin{pmatrix} 3 \\ 5 \end{pmatrix}", r"w = \begin{pmatrix} 3t \\ 5t \end{pmatrix}", r"w = t\begin{pmatrix} 4 \\ 5 \end{pmatrix}"),
    (r"\begin{pmatrix} 1 & 0.5 \\ 0 & 2 \end{pmatrix}", r"\frac12 \begin{bmatrix} 2 & 1 \\ 0 & 4 \end{bmatrix}", r"\begin{pmatrix} 1 & 0 \\ 0.5 & 2 \end{pmatrix}"),
    (r"\{k \mid k = 3j, j \in \mathbb{N}\}", r"\left\{ k\mid k=3j,\ j\in\mathbb{N} \right\}", r"\{k \mid k = 4j, j \in \mathbb{N}\}"),
]  # fmt: skip
COLLECTIONS = [
    ("-2, 9", r"9, -2 ¦ \{9, -2\} ¦ x = 9 \text{ or } x = -2 ¦ -2 and 9 ¦ x = -2, 9 ¦ x_1 = 9, x_2 = -2", "9 ¦ -2, 9, 4 ¦ 9, 9 ¦ [-2, 9]"),
    (r"3 \pm \sqrt2", r"3 - \sqrt2, 3 + \sqrt2 ¦ x = 3 ± √2", r"3 + \sqrt2"),
    ("(1, 4)", r"\left(1, 4\right) ¦ x = 1, y = 4 ¦ y = 4, x = 1 ¦ (x, y) = (1, 4) ¦ 1 < x < 4 ¦ \begin{pmatrix} 1 \\ 4 \end{pmatrix}", r"(4, 1) ¦ [1, 4] ¦ \{1, 4\} ¦ y = 1, x = 4"),
    ("x = 1, y = 4", "(1, 4) ¦ y = 4, x = 1", "(4, 1) ¦ 4, 1 ¦ x = 4, y = 1"),
    ("(1, 2), (3, 4)", r"(3, 4) \text{ and } (1, 2)", "(2, 1), (4, 3)"),
    ("(5, 5]", "(5,5.0]", "(6, 6]"),
    ("x < 3", r"(-\infty, 3) ¦ 3 > x ¦ 2x < 6 ¦ x \in (-∞, 3) ¦ \{x \mid x < 3\}", r"(-\infty, 3] ¦ x ≤ 3 ¦ x > 3 ¦ y < 3 ¦ 3"),
    ("(0, 8]", r"0 < t \leq 8 ¦ 8 >= t > 0 ¦ x > 0 \text{ and } x \le 8 ¦ (0, 3] \cup (3, 8]", r"0 \le t \le 8 ¦ x > 0 \text{ or } x \le 8 ¦ (0, 8)"),
    (r"(-\infty, 1) \cup [2, \infty)", r"x < 1 \text{ or } x \ge 2 ¦ [2, +\infty) ∪ (-\infty, 1)", r"x < 1 ¦ x < 1 \text{ and } x \ge 2"),
    (r"x \neq 2", r"(-\infty, 2) \cup (2, \infty) ¦ \mathbb{R} \setminus \{2\}", "2 ¦ x = 2"),
    ("(-2, 2)", "-2 < x < 2", "x^2 < 4"),
    ("[a, 2a)", "[a, a + a)", "(a, 2a)"),
    (r"(-\infty, \infty)", r"\mathbb{R} ¦ \text{all real numbers}", r"\emptyset"),
    (r"y \ge x + 1", r"x - y \le -1", r"y \le x + 1"),
]  # fmt: skip


@pytest.mark.parametrize(
    ("gold", "equal_answers", "different_answers"),
    [
        pytest.param(*case, id=case[0])
        for case in NUMBERS + UNITS + OPTIONS_AND_TEXT + TIMES_AND_DATES + ALGEBRA + COLLECTIONS
    ],
)
def test_grade_compares_by_gold_type(gold, equal_answers, different_answers):
    expected = dict.fromkeys(equal_answers.split(" ¦ "), grader.Grade(True))
    expected |= dict.fromkeys(different_answers.split(" ¦ "), grader.Grade(False))
    grades = grader.grade_answers((answer, gold) for answer in expected)
    assert dict(zip(expected, grades, strict=True)) == expected


@pytest.mark.parametrize(
    ("output", "correct_gold", "incorrect_gold"),
    [
        ("The answer is 4 1/4 miles.", "4.25", "4"),
        ("She walks 4 1/4 miles.", "4.25", "1/4"),
        ("So she needs 1½ cups.", "1.5", "1"),
        ("It drops to −12 overnight.", "-12", "12"),
        ("The answer is 9 cents.", "9", "$9"),
        ("Each one costs 9 cents.", "9", "$9"),
        ("The total comes to ₩900.", "900", "$900"),
        ("The mass is about 2.5e-3 grams.", "0.0025", "3"),
        ("The count is 4 x 10^5 in all.", "400000", "5"),
        ("The city has 3 million people.", "3000000", "3"),
        ("The side is 2√3 cm long.", r"2\sqrt3", "2"),
        ("The answer is 6 * 7 = 42 tiles.", "42", "6"),
        ("The answer is 2 cats + 4 cats = 6 cats.", "6", "2"),
        ("The answer is $6 x 7 = $42, which is under $50.", "42", "50"),
        ("The answer is 18 dollars for 3 days.", "18", "3"),
        ("The answer is 18, the sum of 9 and 9.", "18", "9"),
        ("The answer is 18. Note that 3 were spare.", "18", "3"),
        ("Answer: the largest $n$ is 31.", "31", "n"),
        ("Final answer: the length of $AB$ equals $\\sqrt{5}$.", r"\sqrt5", "AB"),
        ("Answer: $m$ is 12.", "12", "m"),
        ("Answer: the 3rd term is 14.", "14", "3"),
        ("Answer: She has 17 stamps left.", "17", "7"),
        ("The answer is $x = 2$ or $x = 5$.", "2, 5", "2"),
        ("The answer is x^2 + 1, as expected.", "1 + x^2", "1"),
        ("The roots are 2 and 3.", "3, 2", "3"),
        ("After 3 days, 15 remain.", "15", "3"),
        ("He is a 9-year-old (age 9).", "9", "-9"),
        ("The answer is 2 hours and 5 minutes.", "2 hours 5 minutes", "2"),
        ("It takes 2 hours 5 minutes.", "2 h 5 min", "5"),
        ("The train leaves at 7:20 p.m. today.", "19:20", "7:20 am"),
        ("The answer is 7:20 a.m.", "7:20 AM", "7:20 pm"),
        ("The answer is Jan. 5, 2020.", "2020-01-05", "5"),
        ("So the date is 2020-01-05.", "January 5, 2020", "2014"),
        ("The answer is Lima, because it has 9 million people.", "Lima", "Mali"),
        ("The answer is B.\nThat is since 3 + 4 = 7.", "B", "7"),
        ("The correct option is (C) 2/7.", "C", "B"),
        ("Therefore, option C is correct.", "C", "A"),
        ("Answer: in $ABC$, angle $B$ measures 40 degrees.", "40", "B"),
        ("The answer is 20% of 50 = 10.", "10", "20"),
        ("The answer is C, because 4 < 5.", "C", "5"),
        ("Answer: Yes, since 4 < 5.", "yes", "no"),
        ("**Final Answer:** **E**", "E", "F"),
        ("**Answer**: 12", "12", "2"),
        ("The answer is *12*.", "12", "2"),
        ("__Answer: `12`__", "12", "2"),
        ("### Final Answer\n$$12$$\nIt took 3 steps.", "12", "3"),
        ("#### 1. Area\n3*4=12\n#### 2) Cost\n12*5=60\nSo it costs $60.", "60", "2"),
        ("#### **Step 2**\nThe answer is 60.", "60", "2"),
        ("3 + 4 = 7\n#### C", "C", "7"),
        ("A: 11\nB: 13\nThe answer is B.", "B", "11"),
        ("A: First 2 + 2 = 4. The answer is 4.", "4", "2"),
        (r"The minimum is $\boxed{1}$ and the maximum is $\boxed{8}$.", "1, 8", "8"),
        (r"The side is $\boxed{3}$, so the area is $\boxed{9}$.", "9", "3, 9"),
        (r"It is $\boxed{\frac12}$ or 0.5.", "1/2", "1"),
    ],
)
def test_grade_finds_answer_in_prose(output, correct_gold, incorrect_gold):
    rows = zen_cot.grade({"output": output, "answer": x} for x in (correct_gold, incorrect_gold))
    assert [row["correct"] for row in rows] == [True, False], rows[0]["prediction"]


@pytest.mark.parametrize(
    "output",
    [
        "The answer is 4 pens or 9 pens.",
        "The answer is 4, 8, or 9.",
        "The answer is 4 (or 9).",
        "The answer is 4, or possibly 9.",
        "The answer is 4, maybe 9.",
        "The answer is 4, but it could be 9.",
        "The answer is 4. Or maybe 9.",
        "The answer is either $4 or $9.",
        "The answer is between 4 and 9.",
        "The answer is 4 to 9.",
        "The answer is $4 for adults or $9 for children.",
        "The answer is 4 if n is odd, otherwise 9.",
        "The answer is 4 or nine.",
        "So it is (A) or (B).",
        "The answer is 4-9.",
        "The answer is **4** or **9**.",
        "The answer is not 4.",
        "The answer is at least 4.",
        "The answer is less than 9.",
        "The answer is 4 or more.",
        "She has 4 pens or 9 pens.",
        "It could be 4, 8 or 9.",
        "The answer is (A) or (B).",
        "The answer is A or B.",
        "The answer is (A) 4 or (B) 9.",
        r"\boxed{4} or maybe \boxed{9}",
        r"\boxed{4} pens or \boxed{9} pens",
        r"$\boxed{4}$ or $9$",
        "<answer>4 <or> 9</answer>",
    ],
)
def test_grade_rejects_every_alternative_of_hedge(output):
    rows = zen_cot.grade({"output": output, "answer": gold} for gold in ("4", "9", "A", "B"))
    assert [row["correct"] for row in rows] == [False] * 4, rows[0]["prediction"]
