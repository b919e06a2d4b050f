import pytest

from ftlaunch.findings import Refusal
from ftlaunch.processes.children import Children
from ftlaunch.processes.task import ChildTask

resource = pytest.importorskip("resource")


def test_a_temporary_folder_that_takes_no_more_is_named():
    """A limit on the size of files stands in for the full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with Children() as children, pytest.raises(Refusal) as refusal:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        try:
            children.run(ChildTask[[], str]("platform:python_version", "asking", 60)())
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (finding,) = refusal.value.findings
    assert finding.code == "disk_full" and str(children.scratch.parent) in finding.message and "TMPDIR" in finding.fix
