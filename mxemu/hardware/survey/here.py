"""From this machine's matrix unit to the archive: build, capture, check, and refine on a mismatch.

Each result goes into the archive as soon as it is known, so that an interruption loses little.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from mxemu.errors import InputError, MxemuError
from mxemu.hardware import kits
from mxemu.hardware.answers.captures import compact, full
from mxemu.hardware.answers.captures.report import Report, model_for, report
from mxemu.hardware.answers.finding import Captures
from mxemu.hardware.cases import suites
from mxemu.hardware.cases.vectors import unit_features
from mxemu.hardware.fit import Fit, refine
from mxemu.hardware.fit.journal import REPORT_FILE, UNIT_FILE
from mxemu.hardware.kits import KitChip, KitRecipe
from mxemu.hardware.runner import Runner, RunnerError, checked_timeout
from mxemu.hardware.survey.archive import SurveyArchive
from mxemu.hardware.survey.workshop import build_kit
from mxemu.io.files import PathLike, locked
from mxemu.tasks import Progress, open_executor, run_tasks, stop_if_abandoned

Stage = Callable[[str], AbstractContextManager[Progress]]
"""Given a stage's title, a context that yields the function to call with (done, total)."""
Status = Literal["agrees", "refined", "unexplained", "skipped", "failed"]

# The first pass over the units. It takes seconds for each, and shows all but rare mismatches.
FIRST_CASES = 2 * suites.CHUNK_CASES
# A live refinement's own check can be short, since the whole capture then tests its unit.
_LIVE_CASES = 1_000_000


@dataclass(frozen=True, kw_only=True)
class ProbeSettings:
    cases: int = kits.DEFAULT_CASES
    seed: int = 0
    compiler: str | None = None
    emulator: str | None = None
    timeout: float = 60.0
    """The runner's seconds for each chunk."""
    workers: int | None = None
    """How many units are captured at once."""
    force: bool = False
    """Whether to capture afresh, and to overwrite edits to the kit."""
    stage: Stage = lambda title: nullcontext(lambda done, total: None)

    def __post_init__(self) -> None:
        suites.check_suite(self.cases, self.seed)
        checked_timeout(self.timeout)


@dataclass(eq=False)
class UnitFinding:
    """What became of one unit."""

    recipe: KitRecipe
    status: Status = "failed"
    reason: str = ""
    report: Report | None = None
    """The capture against the catalogue's model, if there is one."""
    fit: Fit | None = None
    files: dict[str, bytes] = field(default_factory=dict, repr=False)
    """What goes into the archive, by its name there."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "unit": self.recipe.name,
            "status": self.status,
            "reason": self.reason,
            # No path of this machine is sent.
            "report": self.report
            and {**self.report.to_dict(), "capture": Path(self.report.capture.path).name},
            "refinement": self.fit and self.fit.status,
            "files": list(self.files),
        }


def probe_here(
    folder: PathLike, chip: KitChip, recipes: Sequence[KitRecipe], settings: ProbeSettings
) -> tuple[list[UnitFinding], SurveyArchive]:
    """Capture some of a chip's units on this machine, and compare them with their models.

    The kit, the full captures and the refinements stay in a subfolder of `folder`, so that the same call
    resumes. A unit that fails is reported in its finding, and does not stop the others.

    Raises InputError if the folder is in use, a tool is missing, or the kit was edited or does not build.
    """
    with locked(folder) as top, open_executor(None, workers=settings.workers) as executor:
        archive = SurveyArchive(top, chip, force=settings.force)
        probe = KitProbe(top / chip.name, chip, recipes, settings, archive, executor)
        probe.capture_briefly()
        probe.capture_in_full()
        probe.refine()
    return probe.findings, archive


class KitProbe:
    """One kit's units on their way into the archive. Its three public methods are called in order."""

    def __init__(
        self,
        folder: Path,
        chip: KitChip,
        recipes: Sequence[KitRecipe],
        settings: ProbeSettings,
        archive: SurveyArchive,
        executor: Executor,
    ) -> None:
        """Write and build the kit."""
        self.findings = [UnitFinding(recipe) for recipe in recipes]
        self._settings, self._archive, self._executor = settings, archive, executor
        with settings.stage(f"Building the kit for {chip.name}"):
            self._kit = build_kit(
                folder,
                chip,
                recipes,
                cases=settings.cases,
                seed=settings.seed,
                compiler=settings.compiler,
                emulator=settings.emulator,
                force=settings.force,
            )

    def capture_briefly(self) -> None:
        cases = min(self._settings.cases, FIRST_CASES)
        self._capture_all("Capturing the first cases", self.findings, cases, afresh=self._settings.force)

    def capture_in_full(self) -> None:
        cases = self._settings.cases
        short = [each for each in self.findings if each.report and each.report.capture.suite_size < cases]
        self._capture_all("Capturing", short, cases, afresh=False)

    def refine(self) -> None:
        for finding in self.findings:
            if finding.status == "unexplained":
                self._refine(finding)
                self._save(finding)

    def _capture_all(self, title: str, findings: Sequence[UnitFinding], cases: int, *, afresh: bool) -> None:
        counts = dict.fromkeys(findings, 0)

        def capture(finding: UnitFinding) -> None:
            def count(done: int) -> None:
                counts[finding] = done
                advance(sum(counts.values()), cases * len(findings))
                stop_if_abandoned()

            self._capture(finding, cases, afresh, count)

        with self._settings.stage(title) as advance:
            for finding, _ in run_tasks(capture, findings, executor=self._executor):
                self._save(finding)
            # Some GPUs take one process at a time, so a unit that failed gets a turn alone.
            for finding in findings:
                if finding.status == "failed" and len(findings) > 1:
                    capture(finding)
                    self._save(finding)

    def _capture(self, finding: UnitFinding, cases: int, afresh: bool, count: Callable[[int], None]) -> None:
        """Capture one unit, and check it against the catalogue's model of the chip that the runner found."""
        recipe, seed, timeout = finding.recipe, self._settings.seed, self._settings.timeout
        path = self._kit.capture_path(recipe)
        if not afresh and not path.exists() and self._archive.files_of("units", recipe.name):
            finding.status = "skipped"
            finding.reason = "the archive has it from an earlier run; --force measures it again"
            return
        try:
            if reason := self._kit.why_missing(recipe, timeout):
                finding.status, finding.reason = "skipped", reason
                return
            for done in self._kit.capture(recipe, cases, seed, timeout, afresh=afresh):
                count(done)
            found = self._checked(full.read_full(path))
        except (RunnerError, InputError) as error:
            finding.status, finding.reason = "failed", str(error)
            return
        finding.report = found
        finding.files = self._compact(recipe, found)
        if found.model and not found.mismatches:
            finding.status, finding.reason = "agrees", ""
        else:
            finding.status, finding.reason = "unexplained", "it has not been refined"
            # An earlier run's refinement is kept until this one's has ended.
            finding.files = self._archive.files_of("units", recipe.name) | finding.files

    def _checked(self, capture: full.FullCapture) -> Report:
        # Several units already keep the workers busy.
        workers = self._settings.workers if len(self.findings) == 1 else 1
        with open_executor(None, workers=workers) as executor:
            return report(capture, model_for(capture), executor=executor)

    def _compact(self, recipe: KitRecipe, found: Report) -> dict[str, bytes]:
        """With a model that gives every result, the compact form holds them all in a few kilobytes."""
        path = self._kit.folder / f"{recipe.name}{compact.SUFFIX}"
        compact.write_compact(path, found.capture, found.model, found.tally)
        return {path.name: path.read_bytes()}

    def _save(self, finding: UnitFinding) -> None:
        self._archive.add("units", finding.to_dict(), finding.files)

    def _refine(self, finding: UnitFinding) -> None:
        recipe, catalogued = finding.recipe, finding.report
        assert catalogued
        workdir = self._kit.folder / "refined" / recipe.name
        try:
            with self._settings.stage(f"Refining {recipe.name}") as advance:
                fit = finding.fit = self._fit(recipe, workdir, advance)
        except MxemuError as error:
            finding.reason = f"refine stopped: {error}"
            return
        best = catalogued
        if fit.status == "flaky":
            finding.reason = "the same inputs get different answers"
        elif fit.unit is None:
            finding.reason = "refine found no model"
        else:
            with self._settings.stage(f"Checking {recipe.name}") as advance:
                derived = report(catalogued.capture, fit.unit, executor=self._executor, progress=advance)
            if derived.mismatches:
                finding.reason = f"the derived unit misses {derived.mismatches:,} captured results"
            else:
                finding.status, finding.reason, best = "refined", "", derived
                expected = unit_features(catalogued.model) if catalogued.model else {}
                finding.report = replace(catalogued, features=derived.features, model_features=expected)
        finding.files = self._compact(recipe, best)
        for name in (REPORT_FILE, UNIT_FILE) if fit.unit else (REPORT_FILE,):
            finding.files[f"refined/{recipe.name}/{name}"] = (workdir / name).read_bytes()

    def _fit(self, recipe: KitRecipe, workdir: Path, progress: Progress) -> Fit:
        """The capture holds the mismatch, however rare. Only the device can answer further questions."""
        settings = self._settings
        options: dict[str, Any] = {
            "seed": settings.seed,
            "workers": settings.workers,
            "workdir": workdir,
            "force": True,
            "progress": progress,
        }
        fit = refine(Captures(self._kit.capture_path(recipe)), **options)
        if fit.unit:
            return fit
        a, b, k, c, d, scaling = recipe.signature
        if scaling:
            options |= {"scale": scaling.format, "scale_block": scaling.block}
        device = Runner(self._kit.command(recipe), timeout=settings.timeout)
        cases = min(max(settings.cases, 1), _LIVE_CASES)
        return refine(device, (a, b), k=k, acc=(c, d), cases=cases, **options)
