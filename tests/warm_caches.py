"""Fills, once in the warm process, the caches that each launch would fill anew. That is a third of a tiny run."""

import peft.utils.transformers_weight_conversion  # noqa: F401

from ftlaunch.common.serialization import type_adapter
from ftlaunch.config.compose import load_config
from ftlaunch.config.schema import Config
from ftlaunch.data.chat import template
from ftlaunch.failures.signatures import find_signature
from ftlaunch.findings import Finding
from ftlaunch.hardware.machine import Reading
from ftlaunch.launch.inspection import Inspection, versions
from ftlaunch.launch.main import _Planned
from ftlaunch.launch.nodes import Node
from ftlaunch.planning.plan import Plan
from ftlaunch.processes.task import Outcome
from ftlaunch.report import html
from ftlaunch.run.folder import RunRecord
from ftlaunch.run.result import Result
from ftlaunch.supervisor.attempt import Ending
from ftlaunch.worker import samples
from tests.tiny import CHATML

for kind in (Config, Ending, Inspection, Node, Outcome, Plan, Reading, Result, RunRecord):
    type_adapter(kind)
type_adapter(list[Finding])
type_adapter(_Planned)
load_config(["train.lr=1e-3"])
find_signature("")
versions()
for name in html._environment().list_templates(["jinja"]):
    html._environment().get_template(name)
template._compiled(CHATML)
for step in ("JSON arguments", "tool calls"):
    template._compiled_steps(frozenset([step]))
samples.SAMPLE_TOKENS = 8  # Forty would take as long as a tiny run's training.
