"""Times one job on TRL, transformers or lm-eval. Needs the packages of trl-requirements.txt."""

import dataclasses
import math
import tempfile
from typing import Any

import datasets
import transformers
import transformers_jobs
import trl
import trl.trainer.utils
from peer_protocol import (
    Result,
    Work,
    compute_substring_rewards,
    find_largest_divisor,
    get_end_ids,
    serve_job,
)
from torch_setup import CACHE_IMPLEMENTATION, ON_GPU, build_result, load_model, read_clock

MICROBATCH_TOKENS = 32768 if ON_GPU else 512
LOGIT_CHUNK_SIZE = 32768 if ON_GPU else 2048

# TRL's logit chunk is sized for a GPU. One that fits a CPU's cache is faster there.
trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE = LOGIT_CHUNK_SIZE


class Timer(transformers.TrainerCallback):
    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.start = read_clock()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds = read_clock() - self.start


def time_trainer(trainer: Any) -> float:
    timer = Timer()
    trainer.add_callback(timer)
    trainer.train()
    return timer.seconds


def build_training_options(work: Work, rows_per_step: int, microbatch: int) -> dict[str, Any]:
    return {
        "output_dir": tempfile.gettempdir(),  # Nothing is saved there.
        "num_train_epochs": 1,
        "per_device_train_batch_size": microbatch,
        "gradient_accumulation_steps": rows_per_step // microbatch,
        "learning_rate": work.get("learning_rate", 1e-5),
        "lr_scheduler_type": "constant",
        "seed": work["seed"],
        # TRL enables both. The weights' dtype sets the precision, and memory is sufficient.
        "bf16": False,
        "activation_checkpointing": False,
        "use_cpu": not ON_GPU,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def describe_batching(trainer: Any) -> dict[str, int]:
    return {
        "microbatch": trainer.args.per_device_train_batch_size,
        "accumulation": trainer.args.gradient_accumulation_steps,
        "optimizer_steps": trainer.state.global_step,
    }


def time_rl_step(work: Work) -> Result:
    model, tokenizer = load_model(work)
    model.generation_config.eos_token_id = get_end_ids(tokenizer, work)
    problems = [
        {"prompt": prompt, "answer": answer}
        for step in zip(work["prompts"], work["answers"], strict=True)
        for prompt, answer in zip(*step, strict=True)
    ]
    row_count = len(work["prompts"][0]) * work["group_size"]
    width = max(len(tokenizer.encode(row["prompt"])) for row in problems) + work["max_new_tokens"]
    lengths: list[int] = []

    def compute_rewards(completion_ids: list[list[int]], **columns: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return compute_substring_rewards(**columns)

    config = trl.GRPOConfig(
        **build_training_options(
            work, row_count, find_largest_divisor(row_count, MICROBATCH_TOKENS // width)
        ),
        num_generations=work["group_size"],
        max_completion_length=work["max_new_tokens"],
        temperature=1.0,
        beta=0.0,
        shuffle_dataset=False,
        cache_implementation=CACHE_IMPLEMENTATION,
    )
    trainer = trl.GRPOTrainer(
        model,
        compute_rewards,
        config,
        datasets.Dataset.from_list(problems),
        processing_class=tokenizer,
    )
    seconds = time_trainer(trainer)
    return build_result(
        "trl",
        sum(lengths),
        seconds,
        cache=CACHE_IMPLEMENTATION,
        logit_tile=LOGIT_CHUNK_SIZE,
        **describe_batching(trainer),
    )


def time_sft(work: Work) -> Result:
    model, tokenizer = load_model(work)
    config = trl.SFTConfig(
        **build_training_options(work, 1, 1),
        max_length=work["width"],
        packing=True,
        completion_only_loss=True,
    )
    documents = datasets.Dataset.from_list(work["documents"])
    trainer = trl.SFTTrainer(model, config, train_dataset=documents, processing_class=tokenizer)
    # The number of rows is known only once the trainer has packed them.
    packed = list(trainer.train_dataset["input_ids"])
    row_count = math.ceil(len(packed) / work["steps"])
    microbatch = find_largest_divisor(row_count, MICROBATCH_TOKENS // work["width"])
    config = dataclasses.replace(config, **build_training_options(work, row_count, microbatch))
    trainer = trl.SFTTrainer(model, config, train_dataset=documents, processing_class=tokenizer)
    seconds = time_trainer(trainer)
    return build_result(
        "trl",
        sum(map(len, packed)),
        seconds,
        packing=config.packing_strategy,
        logit_tile=LOGIT_CHUNK_SIZE,
        attends_across_documents=False,
        **describe_batching(trainer),
    )


def time_prm_training(work: Work) -> Result:
    """TRL 1.14 removed its PRM trainer, which used this trainer, collator and row layout."""
    model, tokenizer = load_model(work, transformers.AutoModelForTokenClassification)
    model.dropout.p = 0.0
    examples = [transformers_jobs.encode_steps(tokenizer, example) for example in work["examples"]]
    row_count = math.ceil(len(examples) / work["steps"])
    width = max(len(example["input_ids"]) for example in examples)
    microbatch = find_largest_divisor(row_count, MICROBATCH_TOKENS // width)
    config = transformers.TrainingArguments(
        **build_training_options(work, row_count, microbatch),
        train_sampling_strategy="group_by_length",
    )
    collate = transformers.DataCollatorForTokenClassification(tokenizer)
    trainer = transformers.Trainer(model, config, collate, datasets.Dataset.from_list(examples))
    seconds = time_trainer(trainer)
    return build_result(
        "transformers", len(examples), seconds, by_length=True, **describe_batching(trainer)
    )


if __name__ == "__main__":
    serve_job(
        {
            "rl_step": time_rl_step,
            "sft": time_sft,
            "prm_train": time_prm_training,
            "prm_score": transformers_jobs.time_prm_scoring,
            "sample": transformers_jobs.time_sampling,
            "evaluate": transformers_jobs.time_evaluation,
            "importance": transformers_jobs.time_importance,
        }
    )
