"""A notebook widget for masking and editing a chain's steps. Needs the extra `notebook`."""

import contextlib
import html
import math
from collections.abc import Iterator, Sequence

import ipywidgets as widgets

from zen_cot.attribution import likelihood
from zen_cot.attribution.estimators import Estimator
from zen_cot.attribution.masking import Variant
from zen_cot.commands import attributing, explaining, solving
from zen_cot.commands.step_editor import StepEditor
from zen_cot.errors import InputError
from zen_cot.evaluation.task_selection import preload_task, select_task
from zen_cot.models.networks import Model
from zen_cot.reporting.display import AnnotatedChain, format_step_numbers
from zen_cot.runtime.storage import Source
from zen_cot.tasks.registry import TaskLike
from zen_cot.text.chains import Chain, Problem, format_answer
from zen_cot.text.formats import CHAIN_FORMATS
from zen_cot.text.scratchpad import MASK


class Explorer(widgets.VBox):
    """Starts from `steps`, or from a sampled chain. `chain` is the displayed record."""

    def __init__(
        self,
        model: Source | Model,
        problem: solving.ProblemLike,
        steps: str | Sequence[str] | None = None,
        answer: explaining.Answer = None,
        prm: Source | Model | None = None,
        *,
        mode: str = attributing.DEFAULT_MODE,
        samples: int | None = None,
        prompt_template: str = "",
        task: TaskLike = "",
    ) -> None:
        attributing.create_estimator(mode, None)  # Rejects an unknown mode.
        task = preload_task(task)
        if isinstance(problem, str):  # It may be empty, for the user to fill in.
            problem = Problem(problem)
        else:
            problem = solving.to_problem(problem, "problem", task)
        self._policy, self._prm = solving.load_policy_and_prm(model, prm, prompt_template)
        self._task, self._extra_columns = select_task(task, self._policy), problem.extra_columns
        self._samples, self._seed = samples, 0
        self._sampled_chain = Chain((), None)
        self._replaced_steps: list[tuple[str, ...]] = []  # For `undo`.
        self.chain: AnnotatedChain | None = None

        self.problem = widgets.Textarea(
            problem.text, rows=3, continuous_update=False, layout={"width": "auto"}
        )
        gold = problem.answer if answer is None else format_answer(answer)
        self.answer = widgets.Text(gold, description="gold answer", continuous_update=False)
        self.mode = widgets.Dropdown(options=attributing.MODES, value=mode, description="mode")
        self.answer.layout.width = self.mode.layout.width = "16em"
        self.sample = widgets.Button(description="Sample a chain", button_style="primary")
        self.undo = widgets.Button(description="Undo sampling", disabled=True)
        self.steps = StepEditor(self._refresh_table, self._refresh_meter)
        self.meter = widgets.FloatProgress(min=0, max=1, layout={"flex": "none", "width": "12em"})
        self.status, self.table = widgets.Label(), widgets.HTMLMath()
        self.status.add_class("tex2jax_ignore").add_class("mathjax_ignore")
        self._log = widgets.Output()  # Shows progress bars, and errors that are not InputErrors.
        self._log_context: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        controls = widgets.HBox([self.sample, self.undo, self.answer, self.mode])
        meter_row = widgets.HBox([self.meter, self.status])
        children = [self.problem, controls, self.steps, meter_row, self._log, self.table]
        super().__init__(children, layout={"max_width": "62em"})

        self.sample.on_click(lambda _: self._sample_chain())
        self.undo.on_click(lambda _: self._restore_steps())
        for control in (self.problem, self.answer, self.mode):
            control.observe(lambda _: self._refresh_table(), "value")
        if steps is None:
            self._sample_chain()
        else:
            split_steps = CHAIN_FORMATS["free_form"].split_steps
            self.steps.set_steps(split_steps(steps) if isinstance(steps, str) else steps)
            self._refresh_table()
        self._log_context = self._log  # Until now, the widget could not be on screen.

    def _get_problem(self) -> Problem:
        text = solving.to_problem(self.problem.value, "problem").text
        problem = Problem(text, extra_columns=self._extra_columns)
        return explaining.replace_gold(problem, self.answer.value.strip(), self._task)

    def _sample_chain(self) -> None:
        self._seed += 1
        with self._show_activity("Sampling a chain..."):
            (record,) = solving.solve(
                self._policy, self._get_problem(), temperature=1.0, seed=self._seed, task=self._task
            )
            self._sampled_chain = Chain(tuple(record["steps"]), record["prediction"])
            if previous_steps := self.steps.get_steps():
                self._replaced_steps.append(previous_steps)
                self.undo.disabled = False
            self.steps.set_steps(self._sampled_chain.steps)
            self._refresh_table()

    def _restore_steps(self) -> None:
        if self._replaced_steps:  # A second click may arrive before the button is disabled.
            self.steps.set_steps(self._replaced_steps.pop())
            self.undo.disabled = not self._replaced_steps
            self._refresh_table()

    def _refresh_table(self) -> None:
        self.chain, self.table.value = None, ""
        steps, mode = self.steps.get_steps(), self.mode.value
        with self._show_activity(f"Computing importance in mode {mode}..."):
            self.chain = explaining.explain(
                self._policy,
                self._get_problem(),
                # A sampled chain keeps its answer, which its steps may not state, until an edit.
                self._sampled_chain if steps == self._sampled_chain.steps else steps,
                prm=self._prm,
                mode=mode,
                samples=None if mode == attributing.DEFAULT_MODE else self._samples,
                task=self._task,
            )
            self.table.value = self.chain.__html__()
            self._refresh_meter()

    def _refresh_meter(self) -> None:
        """The table is of the unmasked chain, so a mask changes only the meter."""
        if chain := self.chain:
            with self._show_activity("Computing the answer's probability..."):
                self.meter.value, self.status.value = self._measure_answer(chain)

    def _measure_answer(self, record: AnnotatedChain) -> tuple[float, str]:
        """Returns the answer's probability after the unmasked steps, and its description."""
        chain = Chain(tuple(record["steps"]), record["prediction"])
        task, target = explaining.make_importance_target(self._task, self._get_problem(), chain)
        masked_indices, detail = self.steps.get_masked_indices(), ""
        if record["mode"] != attributing.DEFAULT_MODE:
            steps = tuple(MASK if i in masked_indices else x for i, x in enumerate(chain.steps))
            fixed_step_count, sample_count = len(steps), record["samples"]
            if record["mode"] == "resample" and masked_indices:
                # The exact form scores fewer tokens after a later mask, so the meter would rise.
                fixed_step_count, sample_count = masked_indices[0] + 1, sample_count or None
                detail = f", with the steps after step {fixed_step_count} resampled"
            estimator = Estimator.create(record["mode"], sample_count)
            ((probability,),) = estimator.estimate_expected_rewards(
                self._policy, task, [target], [[Variant(steps, fixed_step_count)]]
            )
        elif record["answer_probability"] is None:
            return 0, "The chain has no answer."
        elif masked_indices:
            targets = attributing.set_scored_answers(task, [target])
            ((complete, reduced),) = likelihood.compute_log_likelihoods(
                self._policy, targets, [[masked_indices]]
            )
            probability = math.exp(reduced[-1])
            loss = complete.sum() - complete[masked_indices].sum() - reduced.sum()
            detail = f"; the rest of the chain loses {loss:z.1f} nats"
        else:
            probability = record["answer_probability"]
        condition = "with every step"
        if masked_indices:
            condition = f"without {format_step_numbers([i + 1 for i in masked_indices])}"
        return probability, f"Answer probability {probability:.1%} {condition}{detail}."

    @contextlib.contextmanager
    def _show_activity(self, message: str) -> Iterator[None]:
        """Shows `message` during the block, and then any InputError, which a notebook hides."""
        self.meter.value, self.status.value = 0, message
        self._log.outputs = ()
        with self._log_context:
            try:
                yield
            except InputError as error:
                self.chain, self.status.value = None, ""
                text = html.escape(str(error))
                self.table.value = f'<b class="tex2jax_ignore mathjax_ignore">{text}</b>'
