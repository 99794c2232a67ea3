"""Selects the formulas in a user's or a model's text that a notebook's MathJax may typeset."""

import re
from collections.abc import Iterator

from zen_cot.text import formulas

# MathJax also has commands that add links and styles, load code or define macros.
_ALLOWED_COMMANDS = frozenset(
    """
    frac dfrac tfrac binom dbinom sqrt boxed text textbf mathrm mathbf mathbb mathcal operatorname
    displaystyle left right big Big begin end quad qquad overline underline vec hat bar dot tilde
    times cdot div pm mp le leq ge geq lt gt ne neq approx equiv sim cong propto mod bmod pmod mid
    in notin subset subseteq cup cap setminus emptyset forall exists neg land lor to rightarrow
    Rightarrow Leftrightarrow implies iff ldots cdots dots vdots infty partial nabla circ angle
    triangle perp parallel lfloor rfloor lceil rceil langle rangle sum prod int lim min max gcd det
    log ln exp sin cos tan cot sec csc arcsin arccos arctan alpha beta gamma delta epsilon
    varepsilon zeta eta theta lambda mu nu xi pi rho sigma tau phi varphi chi psi omega Gamma Delta
    Theta Lambda Pi Sigma Phi Omega
    """.split()
)
_COMMAND = re.compile(r"\\(?:([a-zA-Z]+)|.)", re.DOTALL)


def split_formulas(text: str) -> Iterator[tuple[str, bool]]:
    """Yields the pieces of `text`, each with whether to typeset it. Prices are not formulas."""
    position = 0
    for start, end, content in formulas.find_latex_spans(text):
        if _ALLOWED_COMMANDS.issuperset(filter(None, _COMMAND.findall(content))):
            yield text[position:start], False
            yield text[start:end], True
            position = end
    yield text[position:], False
