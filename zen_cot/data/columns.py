"""The column names that every command accepts, by role and in order of precedence."""

from collections.abc import Mapping

ALIASES = {
    "problem": ("problem", "question", "prompt", "instruction", "input", "query"),
    "context": ("context", "passage", "body", "story", "article", "paragraph", "premise", "table"),
    "options": ("options", "choices", "answer_choices", "endings"),
    "messages": ("messages", "conversations", "conversation"),
    "answer": (
        *("answer", "final_answer", "answers", "target", "ground_truth", "gold", "gold_answer"),
        *("correct_answer", "expected_answer", "answerkey", "answer_key", "reward_model"),
    ),
    "solution": ("solution", "response", "text", "completion"),
    "steps": ("steps", "completions"),
    "output": ("output", "model_output", "generation", "response", "completion"),
    "labels": ("labels",),
    "prediction": ("prediction",),
    "subject": ("subject",),
    "level": ("level",),
    "split": ("split",),
}


def normalize_name(name: object) -> str:
    """Maps `Final Answer` and `final-answer` to `final_answer`."""
    return str(name).strip().lower().replace(" ", "_").replace("-", "_")


def find_role(name: str, renamed: Mapping[str, str]) -> str | None:
    """`renamed` maps roles to the file's own column names, and takes precedence over ALIASES."""
    name = normalize_name(name)
    roles = [role for role, column_name in renamed.items() if normalize_name(column_name) == name]
    roles += [role for role, aliases in ALIASES.items() if name in aliases]
    return roles[0] if roles else None
