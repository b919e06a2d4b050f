"""One launch, top to bottom: claim the folder, check, plan, supervise, and say how it went."""

from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass

from ftlaunch.cluster.group import Group, NodeLost
from ftlaunch.cluster.placement import detect_placement
from ftlaunch.common.system import on_stop_signals
from ftlaunch.common.terminal import command_line, print_findings, say_labelled
from ftlaunch.config.paths import with_absolute_paths
from ftlaunch.config.schema import Config
from ftlaunch.findings import Exit, Refusal, error, has_errors, refuse
from ftlaunch.integrations.mirror.location import with_checked_mirror
from ftlaunch.integrations.notifying import notifying
from ftlaunch.integrations.tasks import check_integrations, push, tracking
from ftlaunch.launch.default_folder import in_run_folder
from ftlaunch.launch.inspection import FETCH, Inspector, standby_for
from ftlaunch.launch.mirroring import Mirror
from ftlaunch.launch.nodes import examine_nodes, join, weakest
from ftlaunch.launch.setup import claimed, set_up
from ftlaunch.planning.forecast import forecast
from ftlaunch.planning.plan import Plan
from ftlaunch.processes.children import Children
from ftlaunch.report.live import kept_current
from ftlaunch.report.page import write_report
from ftlaunch.report.progress import Progress
from ftlaunch.report.summary import show_forecast, show_plan, show_result
from ftlaunch.run import continuation
from ftlaunch.run.checkpoints import last_step
from ftlaunch.run.folder import RunFolder, RunRecord
from ftlaunch.supervisor.workers import PreparedRun, WorkerSupervisor


@dataclass(frozen=True)
class _Asked:
    """What `launch` was given."""

    config: Config
    original: RunFolder | None
    keeps_tokens: bool


@dataclass(frozen=True)
class _Planned:
    """What the leader tells the other supervisors. Both are None for a run that has finished."""

    record: RunRecord | None = None
    plan: Plan | None = None


class _StoppedEarly(BaseException):
    """A stop signal while no worker exists: there is nothing to save."""


def _stop_early(*_: object) -> None:
    raise _StoppedEarly


def launch(config: Config, original: RunFolder | None = None, *, is_resume: bool = False) -> Exit:
    """Runs or continues the run that `config` describes. Raises `Refusal`, unless the leader of several prints it.

    `original` is the run whose stored `config.yaml` this launch was given. With `is_resume`, and in a Kubernetes Job,
    a run goes on with its own tokens even if the data's files have changed.
    """
    if config.hardware.profile:
        raise refuse("config", "hardware.profile plans for another machine", "use it with `ftlaunch plan`")
    placement = detect_placement()
    on_stop_signals(_stop_early)
    try:
        # `children` starts all other processes. `group` is the supervisors of all nodes, or this one alone.
        with standby_for(config) as children, closing(join(placement, config)) as group:
            try:
                config = with_checked_mirror(with_absolute_paths(config))
                asked = _Asked(config, original, keeps_tokens=is_resume or placement.is_in_job)
                return in_run_folder(config, lambda run: _launch(asked, children, group, run), group=group)
            except Refusal as refusal:
                if group.size == 1:
                    raise
                if group.is_leader:  # Before the group closes: a launcher kills the rest when the first rank exits.
                    print_findings(refusal.findings)
                elif placement.is_in_job:
                    say_labelled("refused", "the first pod's log says why")
                return Exit.REFUSED
    except NodeLost as lost:
        print_findings([error("communication", str(lost), lost.fix)])
        return Exit.NODE_LOST if placement.is_in_job else Exit.REFUSED
    except _StoppedEarly:
        say_labelled("stopped", "on request; the same command goes on from here")
        return Exit.STOPPED


def _launch(asked: _Asked, children: Children, group: Group, run: RunFolder) -> Exit:
    """Claims the run folder, prepares and trains the run, and sends it to the trackers, the hub and the mirror."""
    config = asked.config
    with ExitStack() as stack:
        stack.enter_context(notifying(children, run, config if group.is_leader else None))

        def claim() -> None:
            stack.enter_context(claimed(run))
            if run.exists():
                continuation.check_settings(run, config)
            say_labelled("checking", "the machine, the model and the data")

        group.run_on_leader(type(None), claim)
        mirror = Mirror(children, run, config.checkpoint.mirror if group.is_leader else None)
        group.run_on_leader(type(None), lambda: mirror.catch_up(config))  # It fetches what the folder lacks.
        with mirror.checking():  # It begins to send once these checks have passed.
            prepared = _prepare(run, asked, children, group)

        status = Exit.DONE
        # A finished run comes through here too, to send what a tracker, the hub or the mirror missed.
        with tracking(children, run, config.track.to if group.is_leader else []):
            if prepared:
                status = _train(run, prepared, children, group)
            on_stop_signals(_stop_early)  # The supervisor had taken the signals over.
        if group.is_leader and status == Exit.DONE:
            push(children, run, config)
        must_requeue = status == Exit.STOPPED and group.placement.is_ended_soon
        mirror.finish(has_trained=bool(prepared), must_requeue=must_requeue)
        if status == Exit.DONE:
            group.finish_together()
        return status


def _train(run: RunFolder, prepared: PreparedRun, children: Children, group: Group) -> Exit:
    """Supervises the workers behind a progress bar, and then says how it went."""
    with Progress(run, prepared.total_steps, visible=group.is_leader) as progress:
        supervisor = WorkerSupervisor(run, prepared, children, group, progress.show, progress.tick)
        with kept_current(run) if group.is_leader else nullcontext():
            status = supervisor.supervise()
    if group.is_leader:
        _conclude(run, status)
    return status


def _prepare(run: RunFolder, asked: _Asked, children: Children, group: Group) -> PreparedRun | None:
    """Checks every node, and lets the leader check the rest and plan. Returns None if the run has finished."""
    config = asked.config
    place = group.placement
    # Where torchrun or SLURM has started the ranks, the plan must take their number.
    given_processes = place.local_size if place.adopted else None
    # The leader checks the model and the data in the background, while every node proves its hardware.
    inspector = Inspector(children, config, run, asked.keeps_tokens) if group.is_leader else None
    nodes, hardware_findings = examine_nodes(group, children, config, run)

    def check_and_store() -> _Planned:
        """Plans for the weakest node, and fills the run folder. Raises `Refusal` with whatever the checks found."""
        assert inspector
        inspection = inspector.finish(nodes[0].machine)
        findings = hardware_findings + inspection.findings
        findings += [] if has_errors(findings) else check_integrations(children, config)
        stored = set_up(run, config, children, weakest(nodes), inspection, findings, given_processes)
        if not stored:
            say_labelled("finished", f"already, so nothing was changed; the result is in {run.model}")
            return _Planned()
        record, plan, findings = stored
        print_findings(findings)
        if asked.original:
            print_findings(continuation.changes_since(asked.original, config, record))
        inputs = record.planner_inputs(config, given_processes)
        show_plan(inputs.config, record.shape, record.data, plan)
        if not last_step(run.checkpoints):
            show_forecast(forecast(inputs, plan))
        say_labelled("run", str(run.path))
        return _Planned(record, plan)

    planned = group.run_on_leader(_Planned, check_and_store)
    record = planned.record
    if not (record and planned.plan):
        return None

    def fetch_weights() -> str:
        """Returns the folder of the weights on this node. The leader has fetched its own."""
        return record.model.folder if group.is_leader else children.run(FETCH(config, record.model))

    weights_by_node = group.run_collectively(str, fetch_weights, here=place.local_index == 0)
    node = place.index // place.local_size
    return PreparedRun(
        inputs=record.planner_inputs(config, given_processes),
        plan=planned.plan,
        total_steps=record.total_steps,
        weights=weights_by_node[node],
        gpu_ids=[gpu.id for gpu in nodes[node].machine.gpus],
    )


def _conclude(run: RunFolder, status: Exit) -> None:
    """Writes the report, and prints the result, or else how to go on."""
    with suppress(OSError):  # The disk may be full.
        write_report(run)
    if status == Exit.DONE:
        show_result(run)
    else:
        if status == Exit.STOPPED:
            say_labelled("stopped", f"with step {last_step(run.checkpoints)} saved")
        say_labelled("continue", command_line("ftlaunch", "resume", run.path))
