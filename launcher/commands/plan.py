"""Runs every check and shows the plan with its reasons. It loads no weights and writes no run."""

from ftlaunch.commands.options import Parser, config_from
from ftlaunch.common.terminal import print_findings, print_json, say
from ftlaunch.findings import Exit
from ftlaunch.launch.inspection import Inspector, examine_machine, plan_after, planner_inputs, standby_for
from ftlaunch.report.summary import show_plan
from ftlaunch.run.folder import plan_json


def main(argv: list[str]) -> int:
    parser = Parser("plan", __doc__, json=True)
    parser.add_config()
    arguments = parser.parse(argv)
    config = config_from(arguments)
    with standby_for(config) as children:
        inspector = Inspector(children, config)
        machine, findings = examine_machine(children, config)
        inspection = inspector.finish(None if config.hardware.profile else machine)
    findings += inspection.findings
    inputs = planner_inputs(config, machine, inspection, findings)
    plan, findings = plan_after(findings, inputs)
    if arguments.json:
        print_json(plan_json(plan, findings))
    else:
        print_findings(findings)
        show_plan(config, inputs.shape, inspection.data, plan)
        say("".join(f"\n- {reason}" for reason in plan.reasons))
    return Exit.DONE
