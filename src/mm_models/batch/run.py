"""One run from its first row to its last, going on from wherever an earlier one ended."""

import json
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from tqdm import tqdm

from ..cli.reporting import one_line
from ..errors import InputError
from .jobs import Outcome
from .ledger_v1 import Ledger, open_ledger
from .outputs import Captions, Drawings, Table, replacing
from .plan import Plan, is_pending
from .rows_v1 import Row

Work = Callable[[Iterable[Row], int], Generator[Outcome, None, None]]  # given the rows, and their number

ERRORS_SHOWN = 10  # where a table has them all


@dataclass
class Run:
    output: Table
    settings: dict[str, Any]  # all that decides an answer, besides its row
    flags: dict[str, str]  # for the wording of errors
    overwrite: bool
    new: int = 0
    failed: int = 0
    cut: int = 0

    def perform(self, rows: Iterable[Row], work: Work) -> None:
        with open_ledger(self.output.ledger) as ledger:
            earlier = ledger if self.goes_on(ledger) else None
            if not self.overwrite and self.output.holds_others_work(earlier):
                raise InputError(f"{self.output.name} exists. Choose another --output, or pass --overwrite.")
            with closing(Plan(ledger.folder, earlier, self.overwrite)) as plan:
                for row in tqdm(rows, "Reading", unit=" rows", delay=2, leave=False, disable=None):
                    plan.add(self.output.placed(row))
                self.refuse_if_useless(plan)
                if earlier:
                    print(f"Going on: {plan.pending} of {plan.total} rows are left.", file=sys.stderr)
                ledger.begin(self.settings, afresh=earlier is None)
                with closing(work(plan.pending_rows(), plan.pending)) as outcomes:
                    self.output.write(plan, self.finished_rows(plan, outcomes, ledger), ledger)
            ledger.finish()
        self.report(plan.total)

    def goes_on(self, ledger: Ledger) -> bool:
        now = json.loads(json.dumps(self.settings))
        changed = [name for name in now | ledger.settings if now.get(name) != ledger.settings.get(name)]
        if ledger.is_finished and (self.overwrite or not self.output.exists()):
            return False
        if changed and ledger.has_answers and not self.overwrite:
            name = changed[0]
            raise InputError(
                f"The run that wrote {self.output.name} had `{name}` {ledger.settings.get(name)!r:.200}, not "
                f"{now.get(name)!r:.200}. Repeat its options to go on, or pass --overwrite to start again."
            )
        return not changed

    def finished_rows(self, plan: Plan, outcomes: Iterator[Outcome], ledger: Ledger) -> Iterator[Row]:
        pause = 0.1 if sys.stderr.isatty() else 10  # a log needs few lines
        bar = None
        try:
            for key, row in plan.rows():
                if is_pending(row):
                    row = self.keep(key, row, next(outcomes), ledger)
                    # Begun at the first answer, so that loading does not count in the time left.
                    if bar is None:
                        done = plan.total - plan.pending + 1
                        bar = tqdm(total=plan.total, initial=done, unit=" rows", mininterval=pause, smoothing=0)
                    else:
                        bar.update()
                yield self.noted(row) if row.error else row
        finally:
            if bar is not None:
                bar.close()

    def keep(self, key: str, row: Row, outcome: Outcome, ledger: Ledger) -> Row:
        """Errors are not recorded, so that the next run tries those rows again."""
        if outcome.answer is None:
            return replace(row, error=outcome.error or "It failed.")
        if row.file:
            with replacing(row.file) as draft:
                draft.write_bytes(outcome.png or f"{outcome.answer}\n".encode())
        ledger.record(key, outcome.answer, row.file)
        self.new += 1
        self.cut += outcome.was_cut
        return replace(row, answer=outcome.answer)

    def noted(self, row: Row) -> Row:
        row = replace(row, error=one_line(row.error, self.flags))
        self.failed += 1
        if self.failed <= ERRORS_SHOWN or isinstance(self.output, Captions):
            tqdm.write(f"{one_line(row.where, {})}: {row.error}", file=sys.stderr)
        return row

    def report(self, total: int) -> None:
        if self.failed == total:
            raise InputError(f"None of the {total} row(s) could be answered.")
        counts = {"new": self.new, "kept from before": total - self.new - self.failed, "failed": self.failed}
        print(
            f"Wrote {self.output.name}: " + ", ".join(f"{count} {how}" for how, count in counts.items() if count) + "."
        )
        if self.cut:
            print(f"{self.cut} of the new answers reached --max-new-tokens, and are cut short.", file=sys.stderr)

    def refuse_if_useless(self, plan: Plan) -> None:
        """No picture has been opened yet, so if all rows are bad, the mistake is in the command."""
        if not plan.total:
            raise InputError("The input has no rows.")
        if plan.faulty == plan.total:
            _, first = next(plan.rows())
            how = f"drawn into the folder {self.output.name}" if isinstance(self.output, Drawings) else "answered"
            raise InputError(f"No row can be {how}. {first.where}: {first.error}")
