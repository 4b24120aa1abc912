"""Stop the run, or raise, where the policy says so. All ranks do it at the same batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ckptwatch.monitor import messages
from ckptwatch.monitor.ranks import Ranks
from ckptwatch.monitor.recovery.autopilot import Autopilot
from ckptwatch.policy import Policy
from ckptwatch.schema.findings import Report, ResumeChoice, SavedFile
from ckptwatch.schema.incidents import Incident
from ckptwatch.util.errors import BadCheckpointError
from ckptwatch.util.log import say

_INTERRUPTIONS = ("raise", "stop")
"""The stronger comes first."""


@dataclass(frozen=True)
class Decision:
    """What the leader tells the other ranks at a batch boundary."""

    action: str | None = None
    reason: str = ""
    ask_again: bool = False
    """A save is still being judged in the background, or a recovery has to wait."""
    resume_from: SavedFile | None = None


class Actions:
    """Collects the verdicts that call for an interruption, and acts on them at the next batch boundary.

    Args:
        policy: Says what each verdict calls for.
        ranks: The processes that must all act alike.
        choose_file: Gives the file to resume from.
        autopilot: Takes the run back to a save.
    """

    def __init__(
        self,
        policy: Policy,
        ranks: Ranks,
        choose_file: Callable[[], ResumeChoice | None],
        autopilot: Autopilot,
    ) -> None:
        self._autopilot = autopilot
        self._policy = policy
        self._ranks = ranks
        self._choose_file = choose_file
        self._causes: dict[str, str] = {}
        """For each interruption, the first thing that has called for it, as a clause."""
        self.is_undecided = False
        """Whether the next boundary has to ask the leader what to do."""
        self._has_explained = False

    def expect_verdict(self) -> None:
        """Every rank calls this at a save. Asking the leader is worth it only if the policy can interrupt."""
        actions = (self._policy.on_warning, self._policy.on_error, self._policy.on_bad_step)
        self.is_undecided = any(action in _INTERRUPTIONS for action in actions) or self._policy.recovers

    def note(self, report: Report) -> None:
        """On the leader: take in a verdict."""
        self._autopilot.note(report)
        action = self._policy.action_for(report)
        if action in _INTERRUPTIONS:
            self._causes.setdefault(action, messages.verdict_sentence(report))

    def note_incident(self, incident: Incident) -> None:
        """On the leader: take in a bad step."""
        self._autopilot.note_incident(incident)
        if incident.action in _INTERRUPTIONS:
            self._causes.setdefault(incident.action, messages.incident_sentence(incident))

    def is_stop_due(self, step: int) -> bool:
        """Whether the next boundary will stop the run, as far as is known now. Every rank must call this."""
        if not self.is_undecided:
            return False
        is_due = "stop" in self._causes or not self._ranks.is_leader
        return self._ranks.all_agree(("stop", step), is_due)

    def decide(self, step: int, is_judging: bool) -> str | None:
        """Every rank calls this between batches. Returns why training should stop, if it should.

        Raises:
            BadCheckpointError: The policy says `raise`.
        """
        self._autopilot.follow(step)
        if not self.is_undecided:
            return None
        decision = self._agree(step, is_judging)
        if decision.action == "recover":
            self._autopilot.recover(step)
            decision = self._agree(step, is_judging)  # If that has failed, the run must end.
        self.is_undecided = decision.ask_again
        if decision.action == "raise":
            raise BadCheckpointError(f"Training was stopped, as {decision.reason}", decision.resume_from)
        return decision.reason if decision.action == "stop" else None

    def reset(self) -> None:
        """Training has ended, and whatever follows owes nothing to its verdicts."""
        self._causes = {}
        self.is_undecided = False

    def _agree(self, step: int, is_judging: bool) -> Decision:
        return self._ranks.agree(
            ("boundary", step), None, lambda others: self._propose(step, others is not None, is_judging)
        )

    def _propose(self, step: int, are_all_here: bool, is_judging: bool) -> Decision:
        ask_again = is_judging and are_all_here
        self._causes = self._autopilot.take_demands() | self._causes
        action = next((action for action in _INTERRUPTIONS if action in self._causes), None)
        if action is None and self._autopilot.is_called_for:
            is_ready = are_all_here and not is_judging and self._autopilot.is_ready(step)
            return Decision("recover" if is_ready else None, ask_again=True)
        if action is None:
            return Decision(ask_again=ask_again)
        verdict = self._causes[action]
        if action == "stop" and not are_all_here:
            # A rank that stops alone leaves the others hanging. An exception ends the whole job.
            if not self._has_explained:
                self._has_explained = True
                say(
                    f"training cannot be stopped yet, although {verdict}. The other ranks take no part in "
                    "the saves. Run ckptwatch and save on every rank, or use 'raise' in place of 'stop'."
                )
            return Decision(ask_again=self._policy.recovers)
        self._causes = {}
        choice = self._choose_file()
        reason = f"{verdict}\n{messages.resume_advice(choice)}"
        return Decision(action, reason, ask_again, choice.file if choice else None)
