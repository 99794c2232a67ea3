"""Measures how much of a small update is preserved by `export --dtype=bfloat16`.

python benchmarks/bfloat16_export.py --data=gsm8k:DIRECTORY

Fine-tunes a bfloat16 model in float32 with PyTorch, and compares the change in its solutions'
token log-probabilities before and after rounding. Needs the `reference` extra.
"""

import tempfile
from typing import Any

import numpy as np
import torch
import transformers
from absl import app, flags

import zen_cot

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M", "A bfloat16 checkpoint.")
DATA = flags.DEFINE_string("data", None, "A source of solved problems.", required=True)
STEPS = flags.DEFINE_integer("steps", 8, "Adam steps of one problem each.")
LEARNING_RATE = flags.DEFINE_float("learning_rate", 1e-6, "For Adam.")


def load_model(source: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def compute_log_probs(model: Any, sequences: list[Any]) -> np.ndarray:
    with torch.no_grad():
        losses = [
            torch.nn.functional.cross_entropy(
                model(ids).logits[0, :-1], ids[0, 1:], reduction="none"
            )
            for ids in sequences
        ]
    return -torch.cat(losses).numpy()


def main(_: list[str]) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL.value)
    sequences = [
        tokenizer("\n".join([x.text, *x.solution.steps]), return_tensors="pt").input_ids
        for x in zen_cot.load_problems(DATA.value, STEPS.value, "test")
    ]
    model = load_model(MODEL.value)
    initial = compute_log_probs(model, sequences)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE.value)
    for ids in sequences:
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    update = compute_log_probs(model, sequences) - initial
    print(f"float32: {update.mean():+.4f} nats per token, over {update.size} tokens")
    with tempfile.TemporaryDirectory() as directory:
        model.save_pretrained(f"{directory}/trained")
        tokenizer.save_pretrained(f"{directory}/trained")
        export = zen_cot.export(f"{directory}/trained", f"{directory}/export", dtype="bfloat16")
        for weight in model.parameters():  # Not the buffers, such as RoPE's frequencies.
            weight.data = weight.data.bfloat16().float()
        rounded = {"nearest": model, "export": load_model(str(export))}
        for name, rounded_model in rounded.items():
            change = compute_log_probs(rounded_model, sequences) - initial
            print(
                f"{name}: {change.mean() / update.mean():.1%} of the mean change, "
                f"correlation {np.corrcoef(change, update)[0, 1]:.2f} over tokens"
            )


if __name__ == "__main__":
    app.run(main)
