"""Turn one forward pass into a `Capture`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ckptwatch.activations.capture.arrays import CaptureWriter
from ckptwatch.activations.capture.gates import Gate, GateTracker
from ckptwatch.activations.capture.layers import CapturedOutput, capturing_outputs, hookable
from ckptwatch.activations.capture.measures import UnitAxisFinder, measure_gate, measure_values
from ckptwatch.activations.capture.trees import Tree, is_broken, named_tensors
from ckptwatch.checkpoint import compat
from ckptwatch.checkpoint.formats import live
from ckptwatch.scan.engine import scan
from ckptwatch.scan.items import Item
from ckptwatch.schema.snapshot import Activation, Capture
from ckptwatch.schema.stats import TensorStats
from ckptwatch.util.text import listing

MAX_CALLS = 8
"""How many calls of a module in a loop are recorded. A later one is only if it is the first to break."""


class Observer:
    """Measures what the watched layers return during one forward pass.

    Run the model inside `watching`, pass its result to `returned`, and then ask for the `capture`. Each
    output is measured inside its hook, before an in-place operation can rewrite it.

    Args:
        model: The whole model.
        layers: The modules to watch, by name.
        samples: The batch size, if it is known.
    """

    def __init__(self, model: nn.Module, layers: dict[str, nn.Module], samples: int | None) -> None:
        self._layers = layers
        self._samples = samples
        self._axis_finder = UnitAxisFinder(model)
        self._gates = GateTracker(self._guarded(self._on_gate_applied))
        self._arrays: CaptureWriter | None = None
        self._failure: Exception | None = None
        self._activations: dict[str, Activation] = {}

        # These tell where NaN or +Inf began, and whether it reached the model's result.
        self._has_broken_input: dict[str, bool] = {}
        self._has_seen_broken_output = False
        self._is_result_finite: bool | None = None

        # These tell the gates that make a prediction from those of hidden layers.
        self._weight_uses_at_gate: dict[str, int] = {}
        self._names_by_gate_result = WeakIdKeyDictionary()
        self._returned_names: set[str] = set()

    @contextlib.contextmanager
    def watching(self, arrays: CaptureWriter) -> Iterator[None]:
        """Watch the forward pass in the block, and hand each output to `arrays` as well."""
        self._arrays = arrays
        with contextlib.ExitStack() as stack:
            for name, module in hookable(self._layers).items():
                hook = self._guarded(functools.partial(self._on_input, name))
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            stack.enter_context(capturing_outputs(self._layers, self._guarded(self._on_output)))
            stack.enter_context(self._gates)
            yield
        if self._failure is not None:
            raise self._failure

    def returned(self, module: nn.Module, result: Tree, hidden: bool = False) -> None:
        """Note what one of the outermost modules has returned.

        Args:
            module: The model, or one of the modules that a training step calls directly.
            result: What it returned.
            hidden: The result goes on into another trained module, so it is not the model's prediction.
        """
        tensors = [tensor for _, tensor in named_tensors(result)]
        if tensors:
            self._is_result_finite = not is_broken(result)
        if hidden:
            # The module that takes the result may not be replayed, but its weights still come later.
            self._gates.weight_uses += 1
            return
        has_parameters = next(module.parameters(), None) is not None
        if has_parameters:
            for tensor in tensors:
                self._returned_names.update(self._names_by_gate_result.get(compat.view_base(tensor), ()))

    def capture(self) -> Capture:
        """What was measured. The caller adds what it knows about the input and the weights."""
        activations = {
            name: replace(activation, prediction=self._is_prediction(name))
            for name, activation in self._activations.items()
        }
        layers_that_ran = {activation.module for activation in activations.values()}
        silent = [name for name in self._layers if name not in layers_that_ran]
        not_checked = []
        if silent:
            pronoun = "it" if len(silent) == 1 else "they"
            not_checked.append(
                f"ckptwatch could not capture the activations of {listing(silent)}, because {pronoun} never "
                "ran on the probe input. Watch an enclosing module, or pass probe= with another input."
            )
        return Capture(
            activations,
            float16=any(activation.stats.dtype == "float16" for activation in activations.values()),
            finite_result=self._has_finite_result(),
            silent=silent,
            not_checked=not_checked,
        )

    def _has_finite_result(self) -> bool:
        if self._is_result_finite is not None:
            return self._is_result_finite
        # No tensor was returned, so the last output has to stand in for the result.
        last = next(reversed(self._activations.values()), None)
        return last is None or not last.stats.nan

    def _is_prediction(self, name: str) -> bool:
        """Whether the result of this output's gate was returned, or no weights were applied after it."""
        return name in self._returned_names or self._weight_uses_at_gate.get(name) == self._gates.weight_uses

    def _guarded(self, callback: Callable[..., None]) -> Callable[..., None]:
        """`callback`, hidden from the gate tracker and with its errors held back until the pass has ended.

        Other ranks may be running the same pass, and would wait for ever if this one broke off.
        """

        def guarded(*arguments: object) -> None:
            if self._failure is not None:
                return
            try:
                with compat.torch_functions_disabled():
                    callback(*arguments)
            except Exception as error:
                self._failure = error

        return guarded

    def _on_input(self, layer: str, _module: nn.Module, args: Tree, kwargs: Tree) -> None:
        if not self._has_seen_broken_output:
            self._has_broken_input[layer] = is_broken((args, kwargs))

    def _on_output(self, output: CapturedOutput) -> None:
        if output.call > MAX_CALLS:
            is_first_to_break = not self._has_seen_broken_output and is_broken(output.values)
            if not is_first_to_break:
                return
        self._measure(output)

        gate = self._gates.gate_that_made(output.original)
        if gate is not None:
            self._record_gate([output.name], gate, output.original, before_gate=False)
        else:
            self._gates.tag(output.original, output.name)

        if self._arrays is not None:
            self._arrays.add(output)

    def _measure(self, output: CapturedOutput) -> None:
        (stats,) = scan([Item(output.name, live.wrap(output.values))], threads=torch.get_num_threads())
        assert isinstance(stats, TensorStats)
        has_non_finite = bool(stats.non_finite)
        broken = has_non_finite and is_broken(output.values)
        measures = measure_values(output.values, stats, self._samples)
        self._activations[output.name] = Activation(
            stats,
            output.layer,
            scale=measures.scale,
            peak=measures.peak,
            variation=measures.variation,
            got_non_finite=self._has_seen_broken_output or self._has_broken_input.get(output.layer, False),
            masked=has_non_finite and not stats.nan and not broken,
        )
        if broken:
            self._has_seen_broken_output = True

    def _on_gate_applied(self, names: list[str], gate: Gate, result: torch.Tensor) -> None:
        self._record_gate(names, gate, result, before_gate=True)

    def _record_gate(self, names: list[str], gate: Gate, result: torch.Tensor, before_gate: bool) -> None:
        """Add what a gate has returned to the activations that are its input or its result."""
        if type(result) is not torch.Tensor or result.is_nested:
            return
        measures = measure_gate(result, gate, self._axis_finder)
        for name in names:
            self._activations[name] = replace(
                self._activations[name],
                gate=gate.kind,
                before_gate=before_gate,
                units=measures.units,
                dead=measures.dead,
                saturated=measures.saturated,
            )
            self._weight_uses_at_gate[name] = self._gates.weight_uses
        self._names_by_gate_result.setdefault(result, []).extend(names)
