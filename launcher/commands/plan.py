"""Runs every check, and shows the plan with its reasons, time, cost and disk. It writes no run."""

import sys
from contextlib import redirect_stdout

from ftlaunch.commands.options import Parser, config_from
from ftlaunch.common.terminal import print_findings, print_json, say, say_labelled, say_waiting
from ftlaunch.config.paths import with_absolute_paths
from ftlaunch.findings import Exit, note, refuse
from ftlaunch.hardware.profile import on_nodes, read_profile
from ftlaunch.launch.inspection import Inspector, examine_machine, plan_after, planner_inputs, standby_for
from ftlaunch.launch.measuring import measure
from ftlaunch.planning.forecast import assumed_examples, forecast
from ftlaunch.report.summary import show_forecast, show_plan
from ftlaunch.run.folder import plan_json


def main(argv: list[str]) -> int:
    parser = Parser("plan", __doc__, json=True)
    parser.add_config()
    parser.add_argument("--measure", action="store_true", help="load the weights, and time a few steps here")
    arguments = parser.parse(argv)
    config = config_from(arguments)
    times = None
    if arguments.measure:
        if config.hardware.profile:
            raise refuse("config", "--measure times this machine, not hardware.profile", "leave one of the two out")
        config = with_absolute_paths(config)
    if config.hardware.profile:
        read_profile(config.hardware.profile)  # A mistake in it need not wait for torch.
    say_waiting("checking the machine, the model and the data")
    with standby_for(config) as children:
        inspector = Inspector(children, config)
        machine, checked = examine_machine(children, config)
        job_nodes = max(config.slurm.nodes, config.kubernetes.nodes)
        if config.hardware.profile:
            machine = on_nodes(machine, job_nodes)
        elif job_nodes > 1:
            message = f"this is a plan for this machine, and not for the job's {job_nodes} nodes"
            checked.append(note("profile", message, "name one of those in hardware.profile, as in 8xh100"))
        inspection = inspector.finish(None if config.hardware.profile else machine)
        checked += inspection.findings
        inputs = planner_inputs(config, machine, inspection, checked)
        plan, findings = plan_after(checked, inputs)
        if arguments.measure:
            with redirect_stdout(sys.stderr if arguments.json else sys.stdout):
                say_labelled("measuring", "a few steps and an evaluation")
                plan, times = measure(children, config, machine, inspection, checked)
    expected = forecast(inputs, plan, times)
    if arguments.json:
        print_json(plan_json(plan, findings) | expected.as_json())
    else:
        print_findings(findings)
        show_plan(inputs.config, inputs.shape, inspection.data, plan)
        show_forecast(expected, assumed=None if inspection.data else assumed_examples(inputs.config))
        say("".join(f"\n- {reason}" for reason in plan.reasons))
    return Exit.DONE
