"""The inference jobs, on transformers and lm-eval."""

from importlib import resources
from typing import Any

import datasets
import torch
import transformers
import yaml
from peer_protocol import Result, Work, get_end_ids
from torch_setup import CACHE_IMPLEMENTATION, ON_GPU, build_result, load_model, read_clock

IGNORE_INDEX = -100
SAMPLE_BATCH_SIZE = 256 if ON_GPU else 64
SCORE_BATCH_SIZE = 64 if ON_GPU else 1
EVALUATE_BATCH_SIZE = 128 if ON_GPU else 32


def time_sampling(work: Work) -> Result:
    model, tokenizer = load_model(work)
    end_ids = get_end_ids(tokenizer, work)

    def count_sampled_tokens(prompts: list[str], max_new_tokens: int) -> int:
        inputs = tokenizer(
            prompts,
            add_special_tokens=False,
            padding=True,
            padding_side="left",
            return_tensors="pt",
        ).to(model.device)
        with torch.inference_mode():
            ids = model.generate(
                **inputs,
                max_new_tokens=max_new_tokens,
                do_sample=True,
                temperature=1.0,
                top_k=0,
                top_p=1.0,
                eos_token_id=end_ids,
                pad_token_id=tokenizer.pad_token_id,
                cache_implementation=CACHE_IMPLEMENTATION,
                disable_compile=True,
            )[:, inputs["input_ids"].shape[1] :]
        is_end = torch.isin(ids, torch.tensor(end_ids, device=model.device)).int()
        return int((is_end.cumsum(1) - is_end == 0).sum())

    count_sampled_tokens(["Hello"], 2)
    start = read_clock()
    sorted_prompts = sorted(work["prompts"], key=lambda prompt: len(tokenizer.encode(prompt)))
    rows = [prompt for prompt in sorted_prompts for _ in range(work["group_size"])]
    units = sum(
        count_sampled_tokens(rows[offset : offset + SAMPLE_BATCH_SIZE], work["max_new_tokens"])
        for offset in range(0, len(rows), SAMPLE_BATCH_SIZE)
    )
    batch_size = min(SAMPLE_BATCH_SIZE, len(rows))
    return build_result(
        "transformers", units, read_clock() - start, cache=CACHE_IMPLEMENTATION, batch=batch_size
    )


def encode_steps(tokenizer: Any, example: dict[str, Any]) -> dict[str, list[int]]:
    """The layout of TRL's PRM trainer: each step's label is on the newline that follows it."""
    ids = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    prompt, newline, *steps = tokenizer(
        [example["prompt"], "\n", *example["completions"]], add_special_tokens=False
    )["input_ids"]
    ids += prompt
    labels_by_index = {}
    for step, label in zip(steps, example["labels"], strict=True):
        ids += step + newline
        labels_by_index[len(ids) - 1] = int(label)
    return {
        "input_ids": ids,
        "labels": [labels_by_index.get(index, IGNORE_INDEX) for index in range(len(ids))],
    }


def time_prm_scoring(work: Work) -> Result:
    model, tokenizer = load_model(work, transformers.AutoModelForTokenClassification)
    collate = transformers.DataCollatorForTokenClassification(tokenizer)
    rows = [encode_steps(tokenizer, example) for example in work["examples"]]
    rows.sort(key=lambda row: len(row["input_ids"]))
    scores = []
    start = read_clock()
    with torch.inference_mode():
        for offset in range(0, len(rows), SCORE_BATCH_SIZE):
            batch = collate(rows[offset : offset + SCORE_BATCH_SIZE])
            # Padding on the right needs no mask, which lets attention take its causal fast path.
            logits = model(batch["input_ids"].to(model.device), use_cache=False).logits
            scores.append(logits.softmax(-1).cpu()[batch["labels"] != IGNORE_INDEX])
    return build_result("transformers", len(rows), read_clock() - start, batch=SCORE_BATCH_SIZE)


def compute_answer_log_probs(model: Any, variants: list[dict[str, Any]]) -> list[float]:
    rows = [torch.tensor(variant["ids"]) for variant in variants]
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, -1, "left").to(model.device)
    mask, ids = ids >= 0, ids.clamp(min=0)
    answer_lengths = torch.tensor(
        [variant["answer_tokens"] for variant in variants], device=model.device
    )
    max_answer_length = int(answer_lengths.max())
    logits = model(
        ids,
        attention_mask=mask,
        position_ids=(mask.cumsum(1) - 1).clamp(min=0),
        logits_to_keep=max_answer_length + 1,
        use_cache=False,
    ).logits[:, :-1]
    targets = ids[:, ids.shape[1] - max_answer_length :, None]
    log_probs = logits.float().log_softmax(-1).gather(2, targets)[..., 0]
    in_answer = (
        torch.arange(max_answer_length, 0, -1, device=model.device) <= answer_lengths[:, None]
    )
    return log_probs.where(in_answer, 0.0).sum(1).tolist()


def time_importance(work: Work) -> Result:
    model, _ = load_model(work)
    start = read_clock()
    with torch.inference_mode():
        log_probs = [compute_answer_log_probs(model, variants) for variants in work["chains"]]
    result = build_result(
        "transformers", len(log_probs), read_clock() - start, batch="one chain's variants"
    )
    return {**result, "log_probs": log_probs}


def time_evaluation(work: Work) -> Result:
    # Slow to import, and no other job needs them.
    import lm_eval
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM

    model, tokenizer = load_model(work)
    splits = {"train": work["shots"], "test": work["problems"]}
    config = yaml.safe_load((resources.files(lm_eval) / "tasks/gsm8k/gsm8k.yaml").read_text())
    config["generation_kwargs"]["max_gen_toks"] = work["max_new_tokens"]
    config["generation_kwargs"]["cache_implementation"] = CACHE_IMPLEMENTATION
    config["generation_kwargs"]["disable_compile"] = True
    config |= {
        "custom_dataset": lambda **_: datasets.DatasetDict(
            {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
        ),
        "num_fewshot": len(work["shots"]),
        "fewshot_config": {"sampler": "first_n"},
    }
    tasks = {"gsm8k": ConfigurableTask(config=config)}
    harness = HFLM(model, tokenizer=tokenizer, batch_size=EVALUATE_BATCH_SIZE)
    start = read_clock()
    with torch.inference_mode():
        scores = lm_eval.evaluate(harness, tasks, bootstrap_iters=0)["results"]["gsm8k"]
    seconds = read_clock() - start
    units = len(work["problems"])
    result = build_result(
        "lm_eval",
        units,
        seconds,
        batch=EVALUATE_BATCH_SIZE,
        cache=CACHE_IMPLEMENTATION,
        filter="strict-match",
    )
    return {**result, "correct": round(scores["exact_match,strict-match"] * units)}
